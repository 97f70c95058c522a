"""What stored results say: summaries, comparisons and the same-work check."""
