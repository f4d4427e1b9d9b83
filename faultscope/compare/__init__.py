"""How two files differ and why, where one file came from, and how fast each runs."""
