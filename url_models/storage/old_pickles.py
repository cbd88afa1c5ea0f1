"""Classifiers that were pickled before a pickle held the stored format. Those name private modules that have moved.

Each is turned into the state that a pickle holds today. Classes are found by name, as they are in any pickle.
"""

import pickle
import pkgutil
from collections import namedtuple
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from url_models.storage.formats import FeatureClassifierFile
from url_models.storage.migrations import fitted_from_flat
from url_models.storage.reader import PathLike, user_path

_RENAMED = {  # by the last part of the old module's name
    "method": "base",
    "foreign": "external",
    "methods": "external",
    "whitened": "auto",
}
_MOVED_NAMES = {"Centroids": "scorers", "Linear": "scorers", "Refitted": "refitted"}
_Estimate = namedtuple("_Estimate", "accuracy low high tested")
_PLAIN_STATES = ("Learned", "Fitted", "Familiarity", "Examples", "Viewing")  # classes whose attributes are all we need


def load_old_pickle(path: PathLike) -> Any:
    """Open a pickle that fails with `No module named 'url_models.adaptation'`, or another of that package's modules.

    Like any pickle it can run code, so open only your own. Then `save` its classifiers, or pickle them again.

    Args:
        path: A file from `pickle.dump`.

    Returns:
        What was pickled, with each `FewShotClassifier` and `FeatureClassifier` in it converted.

    Examples:
        >>> import pathlib, pickle, url_models as um
        >>> size = pathlib.Path("old.pickle").write_bytes(pickle.dumps({"version": 1}))
        >>> um.load_old_pickle("old.pickle")
        {'version': 1}
    """
    with user_path(path).open("rb") as file:
        return _Unpickler(file).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("url_models."):
            if name in _PLAIN_STATES:
                return SimpleNamespace
            if name == "AccuracyEstimate":
                return _Estimate
            if name in _CONVERSIONS:
                return _converting(pkgutil.resolve_name(f"url_models:{name}"), _CONVERSIONS[name])
        if module.startswith(("url_models.adaptation.", "url_models.methods.")):
            last = module.rpartition(".")[2]
            last = _MOVED_NAMES.get(name) or _RENAMED.get(last, last)
            today = pkgutil.walk_packages(pkgutil.resolve_name("url_models.methods").__path__, "url_models.methods.")
            module = next(found.name for found in today if found.name.endswith(f".{last}"))
        return super().find_class(module, "External" if name == "_Borrowed" else name)


def _stored_fit(old: SimpleNamespace) -> dict[str, Any]:
    """A scorer goes as it is, with anything that a caller's own method fitted."""
    return vars(old) | {
        "classes": old.classes.tolist(),
        "estimate": old.estimate and tuple(old.estimate),
        "familiarity": old.familiarity and vars(old.familiarity),
    }


def _converting(kind: type, convert: Callable[[Any, dict[str, Any]], dict[str, Any]]) -> type:
    """Return a subclass whose instances take an old state, and are then of this `kind`."""

    def take_state(self: Any, old: dict[str, Any]) -> None:
        self.__class__ = kind
        self.__setstate__(convert(kind, old))

    return type(kind.__name__, (kind,), {"__setstate__": take_state})


def _image_state(kind: Any, old: dict[str, Any]) -> dict[str, Any]:
    learned = old["_learned"]
    backbones = [old["backbone"], *old["_other_backbones"]]
    options = {name: old[name] for name in ("batch_size", "bit_depth", "resize", "image_size")}
    state = kind(backbones, old["method"], device=backbones[0].device, **options).__getstate__()
    if learned:
        support = learned.examples and vars(learned.examples) | {"labels": learned.labels, "pile": learned.pile}
        state["file"] |= {
            "fitted": fitted_from_flat(_stored_fit(learned.fitted) | {"support": support}, old["method"].teachers),
            "previews": {"paths": support["names"]} | support if support else {},
            "tuned": learned.tuned and learned.tuned.network.state_dict(),
        }
    return state


def _feature_state(kind: Any, old: dict[str, Any]) -> dict[str, Any]:
    state = {name: value for name, value in old.items() if name not in ("_method", "estimate_")}
    if "_fitted" in old:
        method = old["_method"]
        file = FeatureClassifierFile.header() | {
            "method": {"name": method.name, "options": method.options, "teachers": method.teachers},
            "fitted": _stored_fit(old["_fitted"]),
            "width": old["n_features_in_"],
            "double": old["_dtype"] == torch.float64,
            "columns": None,  # any are among the other attributes
        }
        state["_fitted"] = {"file": file, "method": method, "options": {}}
    return state


_CONVERSIONS = {"FewShotClassifier": _image_state, "FeatureClassifier": _feature_state}
