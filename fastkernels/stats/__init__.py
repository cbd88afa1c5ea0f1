"""Statistics of data: the tests, the witness, choosing columns, and KID and its kin."""
