"""What a classifier writes: its own file, predictions, sorted folders and an exported graph."""
