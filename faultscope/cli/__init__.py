"""The command line: it parses, calls the API once, and prints."""
