"""Faults while the model runs, in the worker process. docs/running.md describes the method."""
