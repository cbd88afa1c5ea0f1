"""Comparing networks: their layers, the meter, `cka_matrix` and mutual neighbours."""
