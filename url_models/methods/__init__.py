"""One file for each method. `adaptation/methods.py` lists them."""
