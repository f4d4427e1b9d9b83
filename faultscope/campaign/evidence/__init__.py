"""A whole file's hard-failure rate, from the cheapest evidence that is valid for each part of the file.

Some bits can't be a hard failure by construction. The output head is counted, bit by bit. Bits that are
predicted harmless are screened in pools, after Dorfman's group testing, and the rest get single trials.
Predictions only choose among these, and never enter an estimate. docs/precision.md has the method.
"""
