"""Feature extractors, each with its own preprocessing."""

ARCHITECTURES = ("resnet18", "conv4", "meta-dataset-resnet18", "wide-resnet")  # here, where the help needs no torch
