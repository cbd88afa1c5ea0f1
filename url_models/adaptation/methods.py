"""The methods by name. A method's options are its function's keyword-only arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from url_models.adaptation import classical, projection, teachers, tuning, whitening
from url_models.adaptation.task import Scorer, Task
from url_models.errors import UserError, require_choice, warn
from url_models.limits import MOST_HISTORY_ENTRIES, MOST_METHOD_STEPS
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
    return checked(
        options, {each.name: each.annotation for each in _parameters(name)}, name, {"steps": MOST_METHOD_STEPS}
    )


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
            self.require_room(tasks[0].features.shape[1])
            return list(METHODS[self.name](tasks, **self.options))
        return [METHODS[self.name](task, **self.options) for task in tasks]

    def tune(self, *support: Any) -> Any:
        return METHODS[self.name](*support, **self.options)

    def require_room(self, width: int) -> None:
        options = self.resolved().options
        most = max(0, MOST_HISTORY_ENTRIES // width**2 - 1)
        if options.get("history") and options["steps"] > most:
            raise UserError(
                f"{self.name} can keep the weights of at most {most:,} steps at "
                f"a width of {width}, but has {options['steps']:,}. Take fewer steps, or leave out --curves."
            )

    def took_no_step(self, scorer: Scorer) -> bool:
        """Whether it was to learn, but found nothing to learn from, and so is ncc."""
        stayed = isinstance(scorer, projection.Centroids) and scorer.weight is None
        return stayed and self.name in _MANY_AT_ONCE and bool(self.resolved().options.get("steps"))

    def diverged(self, where: str = "") -> UserError:
        return UserError(f"The fit of {self.name} diverged{where}: its weights left the range of floats. Lower its lr.")

    def vetted(self, scorer: Scorer) -> Scorer:
        """For a fit that is handed to the user."""
        if not scorer.is_sound():
            raise self.diverged()
        losses = getattr(scorer, "losses", None)
        if losses is not None and len(losses) and losses[-1] - losses[0] > losses[0].abs() + 0.1:
            warn(
                f"The loss of {self.name} rose from {losses[0]:.3g} to {losses[-1]:.3g} as it was fitted. Lower its lr."
            )
        if self.took_no_step(scorer):
            warn(f"{self.name} took no step, and is ncc: it needs 4 examples, and a class with 2 or more.")
        return scorer
