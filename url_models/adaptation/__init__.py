"""Few-shot heads, and the adaptation of a backbone to one task."""
