"""How fast a file runs, and why two differ."""
