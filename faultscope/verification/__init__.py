"""Is it the file, the runtime or the hardware? One comparison of a GGUF with another side."""
