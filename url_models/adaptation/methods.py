"""The methods by name. A method's options are its function's keyword-only arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from url_models.adaptation import classical, projection, teachers, tuning, whitening
from url_models.adaptation.task import Scorer, Task
from url_models.errors import UserError, require_choice
from url_models.options import checked

# (tasks) -> scorers
_MANY_AT_ONCE: dict[str, Callable[..., Any]] = {
    "ncc": projection.ncc,
    "pa": projection.pa,
    "mokd": projection.mokd,
    "ssl-hsic": projection.ssl_hsic,
}
# (task) -> scorer
_ONE_AT_A_TIME: dict[str, Callable[..., Any]] = {
    "auto": whitening.auto,
    "mahalanobis": classical.mahalanobis,
    "logistic": classical.logistic,
    "svm": classical.svm,
    "knn": classical.knn,
    "sur": teachers.sur,
}
# (backbone, images, labels, classes) -> (a tuned copy of the backbone, scorer)
_TUNING: dict[str, Callable[..., Any]] = {"tsa": tuning.tsa, "finetune": tuning.finetune}
METHODS = _MANY_AT_ONCE | _ONE_AT_A_TIME | _TUNING
_COMBINATIONS = Literal["concat", "sum", "best"]


def _parameters(name: str) -> list[inspect.Parameter]:
    require_choice("method", name, METHODS)
    return [each for each in inspect.signature(METHODS[name]).parameters.values() if each.kind is each.KEYWORD_ONLY]


def checked_options(name: str, options: Any) -> dict[str, Any]:
    return checked(options, {each.name: each.annotation for each in _parameters(name)}, name)


@dataclass(frozen=True)
class Method:
    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    teachers: str = "concat"  # how several backbones' features are used

    @staticmethod
    def parse(text: str, **options: Any) -> "Method":
        """From text such as `mokd:gamma=1:search=both`."""
        name, *parts = (part.strip() for part in str(text).split(":"))
        require_choice("method", name, METHODS)
        given: dict[str, Any] = {}
        for key, equals, value in (map(str.strip, part.partition("=")) for part in parts):
            if not equals or key in given:
                raise UserError(f"Write each option of {text!r} once, as in mokd:gamma=1:search=both.")
            given[key] = value
        given |= options
        how = checked({"teachers": given.pop("teachers", "concat")}, {"teachers": _COMBINATIONS}, name)
        return Method(name, checked_options(name, given), **how)

    @property
    def tunes_backbone(self) -> bool:
        return self.name in _TUNING

    def resolved(self, *fallbacks: Mapping[str, Any]) -> "Method":
        """With every option filled in: its own, then the last fallback that has it, then the default."""
        options = {each.name: each.default for each in _parameters(self.name)}
        for layer in (*fallbacks, self.options):
            options |= {name: value for name, value in layer.items() if name in options}
        return replace(self, options=options)

    def fit(self, tasks: Sequence[Task]) -> list[Scorer]:
        if self.tunes_backbone:
            raise UserError(f"{self.name} adapts the backbone, so it needs images. Use FewShotClassifier or evaluate.")
        if self.name in _MANY_AT_ONCE:
            return list(METHODS[self.name](tasks, **self.options))
        return [METHODS[self.name](task, **self.options) for task in tasks]

    def tune(self, *support: Any) -> Any:
        return METHODS[self.name](*support, **self.options)
