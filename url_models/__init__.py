"""Cross-domain few-shot classification: URL distillation, MOKD and other heads, and Meta-Dataset's episodes."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from url_models._api import *  # noqa: F403
    from url_models.classifier.features import FeatureClassifier as FeatureClassifier
else:

    def __getattr__(name: str) -> Any:
        """Torch is imported on first use, so that the command can answer --help and mistakes at once."""
        if name == "FeatureClassifier":  # and scikit-learn only for this
            return importlib.import_module("url_models.classifier.features").FeatureClassifier
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("url_models._api")
            globals().update(
                {name: getattr(api, name) for name in api.__all__}, __all__=[*api.__all__, "FeatureClassifier"]
            )
        if name not in globals():
            raise AttributeError(f"module 'url_models' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
