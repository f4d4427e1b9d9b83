"""A whole trial: the engine's measurement, the metrics' readings and the defences' verdicts."""
