"""Classifiers from a few labelled examples. The defaults are here, where the help reads them without torch."""

DEFAULT_BACKBONE = "facebook/dinov2-small"
RESIZES = ("squash", "pad", "crop", "backbone")
THRESHOLD = 0.05  # of familiarity
