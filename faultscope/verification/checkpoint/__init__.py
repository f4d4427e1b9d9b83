"""A GGUF against the checkpoint that it was converted from, as transformers computes it."""
