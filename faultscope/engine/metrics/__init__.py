"""What a trial records: scores of its logits, generated text, and users' own metrics."""
