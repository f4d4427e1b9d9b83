"""A running llama-server or Ollama as a side."""
