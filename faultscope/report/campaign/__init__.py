"""A campaign's results as text, pages and figures."""
