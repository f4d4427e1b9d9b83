"""The census: whether each bit of the output head is a hard failure, worked out without a pass for each.

A flip in row v of the head moves token v's logit at every position and no other, so the new loss follows
from the clean pass. Bounds settle most flips, and the loss is computed for the rest.
"""
