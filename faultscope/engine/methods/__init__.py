"""The ways to run a fault: replay, the head shortcut, and a real load."""
