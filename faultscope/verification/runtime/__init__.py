"""A second build of llama.cpp, or a GPU, as a side."""
