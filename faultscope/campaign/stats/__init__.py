"""Strata, the order of draws, estimates and the stopping rule."""
