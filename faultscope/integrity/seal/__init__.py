"""The seal: its format, its codes, and mending by it."""
