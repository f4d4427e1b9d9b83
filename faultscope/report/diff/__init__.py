"""Two files' differences, and a file's history, in words."""
