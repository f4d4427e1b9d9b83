"""How a file was made."""
