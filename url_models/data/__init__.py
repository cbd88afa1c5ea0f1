"""Domains from folders, stores and records, and the episodes drawn from them."""
