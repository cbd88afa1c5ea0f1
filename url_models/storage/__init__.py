"""Files: their formats, the migrations of older ones, and the one reader and writer."""
