"""Mending a model: from its seal, from an intact copy, or by a guess."""
