"""Lanes: many faults in one pass, each in its own copy of the probe. docs/method/engine.md explains how."""
