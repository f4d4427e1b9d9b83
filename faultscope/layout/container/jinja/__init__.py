"""The dialect of Jinja in which llama.cpp renders chat templates.

llama.cpp has an engine of its own, with no C interface. It lacks much that Jinja2 has, and forgives much that
Jinja2 doesn't, so Jinja2 can't say whether a template works there. Its strings are bytes, which these modules
hold as Latin-1 text.
"""
