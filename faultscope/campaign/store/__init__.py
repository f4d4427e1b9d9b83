"""The results file, and its rows."""
