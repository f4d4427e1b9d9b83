"""Faults while the model runs, in the worker process. docs/method/engine.md describes the method."""
