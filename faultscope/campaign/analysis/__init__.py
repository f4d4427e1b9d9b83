"""From stored measurements to rates, means and comparisons."""
