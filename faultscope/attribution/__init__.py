"""Which tensors cause a quantized file's drift from its source, and a recipe that spends the bytes better."""
