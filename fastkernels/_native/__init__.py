"""Private: the path to the native code. autograd → ops → engine → the compiled modules."""
