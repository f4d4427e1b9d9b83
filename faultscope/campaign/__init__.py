"""Campaigns: a `spec` is turned into a `design`, which is `run` into a `store`, which `analysis` reads."""
