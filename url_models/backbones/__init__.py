"""Feature extractors, each with its own preprocessing."""
