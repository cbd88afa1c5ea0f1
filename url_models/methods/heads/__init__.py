"""Methods that fit a head on frozen features, and need no training beforehand."""
