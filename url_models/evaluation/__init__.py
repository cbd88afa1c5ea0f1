"""Few-shot evaluation, retrieval, and their tables and reports."""
