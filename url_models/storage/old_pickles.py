"""Classifiers that were pickled before a pickle held the stored format. Those name private modules that have moved."""

import pickle
import pkgutil
from types import SimpleNamespace
from typing import Any

import url_models as um
from url_models import methods
from url_models.classifier.fitted import Fitted
from url_models.classifier.parts import Parts
from url_models.storage.formats import ImageOptions
from url_models.storage.migrations import fitted_from_flat
from url_models.storage.reader import PathLike, user_path

_RENAMED = {  # by the last part of the old module's name
    "task": "base",
    "method": "base",
    "foreign": "external",
    "methods": "external",
    "whitened": "auto",
}
_MOVED_NAMES = {"Centroids": "scorers", "Linear": "scorers"}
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
            if name in ("FewShotClassifier", "FeatureClassifier"):
                return _OldImageClassifier if name == "FewShotClassifier" else _OldFeatureClassifier
        if module.startswith(("url_models.adaptation.", "url_models.methods.")):
            last = module.rpartition(".")[2]
            last = _MOVED_NAMES.get(name) or _RENAMED.get(last, last)
            today = pkgutil.walk_packages(methods.__path__, f"{methods.__name__}.")
            module = next(found.name for found in today if found.name.endswith(f".{last}"))
        return super().find_class(module, "External" if name == "_Borrowed" else name)


def _fields_of(old: SimpleNamespace) -> dict[str, Any]:
    return vars(old) | {"familiarity": old.familiarity and vars(old.familiarity)}


class _OldImageClassifier(Parts):
    def __setstate__(self: Any, old: dict[str, Any]) -> None:
        self.__class__, learned = um.FewShotClassifier, old["_learned"]
        backbones = [old["backbone"], *old["_other_backbones"]]
        self._assemble(backbones, old["method"], ImageOptions.model_validate(old))
        vars(self).update(batch_size=old["batch_size"], _own_networks=backbones, _transform=None)
        if learned:
            support = learned.examples and vars(learned.examples) | {"labels": learned.labels, "pile": learned.pile}
            fields = fitted_from_flat(_fields_of(learned.fitted) | {"support": support}, self.method.teachers)
            self._state = Fitted(method=self.method, tuned=learned.tuned, **fields)


class _OldFeatureClassifier:
    def __setstate__(self: Any, old: dict[str, Any]) -> None:
        self.__class__ = um.FeatureClassifier
        vars(self).update({name: value for name, value in old.items() if name not in ("_method", "estimate_")})
        if "_fitted" in old:
            self._fitted = Fitted(method=old["_method"], **_fields_of(old["_fitted"]))
