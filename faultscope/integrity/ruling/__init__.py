"""Whose bytes are right when a model differs from a seal or a reference.

A difference has four causes: the model is damaged, the baseline is, the user made the change, or these are
two models. Only the first allows a repair, so it must be shown by evidence.
"""
