"""How good a whole file is: perplexity, divergence from another, and accuracy on tasks."""
