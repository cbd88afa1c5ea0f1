"""Few-shot methods. base.py has their types, and registry.py their names."""
