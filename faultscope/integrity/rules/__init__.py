"""What `check` looks for in a file by itself."""
