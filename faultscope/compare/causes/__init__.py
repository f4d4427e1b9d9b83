"""Why two files differ."""
