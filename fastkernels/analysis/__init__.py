"""Tools for studying networks and data, on top of the public functions."""
