"""Carrying a campaign out: its models, its workers, and the passes that each makes."""
