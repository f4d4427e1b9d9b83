"""Findings and rulings in words, with the commands that they advise."""
