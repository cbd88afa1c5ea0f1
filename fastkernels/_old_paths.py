"""Modules that were released at the package's top level still import, and unpickle, from there."""

import importlib
import sys

FOLDERS = {
    "analysis": ("activations", "independence", "models", "similarity"),
    "_inputs": ("arguments", "distributed"),
    "_native": ("autograd", "contracts", "engine", "feature_space", "ops", "torch_state"),
}


def install() -> None:
    for folder, names in FOLDERS.items():
        for name in names:
            module = sys.modules[f"fastkernels.{name}"] = importlib.import_module(f"fastkernels.{folder}.{name}")
            setattr(sys.modules["fastkernels"], name, module)
