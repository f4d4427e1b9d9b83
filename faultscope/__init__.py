"""Map, flip, measure, compare and mend the bits of GGUF model files."""
