"""Classifiers from a few labelled examples. The defaults are here, where the help reads them without torch."""

DEFAULT_BACKBONE = "facebook/dinov2-small"
RESIZES = ("squash", "pad", "crop", "backbone")
THRESHOLD = 0.05  # of familiarity
DEFAULT_NAMES_BACKBONE = "google/siglip-base-patch16-224"
DEFAULT_TEXT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
