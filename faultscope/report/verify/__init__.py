"""Where two sides part, in words and as a page."""
