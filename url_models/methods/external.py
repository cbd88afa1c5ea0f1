"""Functions and scikit-learn estimators as methods, and a scorer around whatever they have fitted."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from url_models.errors import UserError, first_line
from url_models.methods.base import Method, Scorer, Task
from url_models.options import as_table


class _AlsoAnArray(Tensor):
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(force=True), dtype)


def readable(values: Tensor) -> Tensor:
    """Return a tensor that stays on its device for a head in torch, and comes to the host for one that uses NumPy."""
    return values if values.is_cpu else values.as_subclass(_AlsoAnArray)


@dataclass
class Refitted(Scorer, kind="refitted"):
    """What a caller's own method fitted.

    Storing `model` would take pickled code, so it is fitted again from the support set.
    """

    features: Tensor
    labels: Tensor
    classes: int
    widths: tuple[int, ...]
    model: Any = None  # a function from queries to logits, or anything with a `predict`

    @staticmethod
    def of(task: Task, model: Any) -> "Refitted":
        if not callable(model) and not hasattr(model, "predict"):
            raise UserError(
                f"A method's fit must give a function of the queries, or have a `predict`, but gave {model!r}."
            )
        return Refitted(task.features.clone(), task.labels, task.classes, task.widths, model)

    def task(self) -> Task:
        return Task(self.features, self.labels, self.classes, self.widths)

    def state(self) -> dict[str, Any]:
        return Scorer.state(replace(self, model=None))

    def __call__(self, query: Tensor) -> Tensor:
        if not hasattr(self.model, "predict"):
            return self._answer(self.model, query, (self.classes,)).to(query.dtype)
        chosen = self._answer(self.model.predict, query, ())[:, None] == torch.arange(self.classes, device=query.device)
        logits = self._scores(query, chosen).to(query.dtype)
        # `predict` has the last word: an SVM's probabilities, for one, can disagree with it.
        others = logits.masked_fill(chosen, -math.inf).amax(1, keepdim=True)
        return torch.where(chosen & (logits <= others), others + 1e-5 * (1 + others.abs()), logits)

    def _scores(self, query: Tensor, chosen: Tensor) -> Tensor:
        if hasattr(self.model, "predict_proba"):
            return self._answer(self.model.predict_proba, query, (self.classes,)).clamp_min(1e-30).log()
        if not hasattr(self.model, "decision_function"):
            return chosen.float().clamp_min(1e-30).log()
        if self.classes > 2:
            return self._answer(self.model.decision_function, query, (self.classes,))
        margins = self._answer(self.model.decision_function, query, ())  # in favour of the second class
        return torch.stack([0 * margins, margins], 1)

    def predictions_by_step(self, query: Tensor) -> tuple[Tensor, Tensor]:
        if not hasattr(self.model, "predict"):
            return super().predictions_by_step(query)
        return self._answer(self.model.predict, query, ())[None], self.is_sound()

    @staticmethod
    def _answer(ask: Any, query: Tensor, columns: tuple[int, ...]) -> Tensor:
        answer = torch.as_tensor(ask(readable(query))).as_subclass(Tensor).to(query.device)
        if answer.shape != (len(query), *columns):
            wanted = f"give {columns[0]} scores" if columns else "predict one label"
            raise UserError(f"A head must {wanted} for each of {len(query)} rows, but gave {tuple(answer.shape)}.")
        return answer


class External(Method):
    """A function of (features, labels), or an estimator, which is cloned for each task."""

    def __init__(self, source: Any, arguments: dict[str, Any]) -> None:
        self.name, self._source = getattr(source, "__name__", type(source).__name__), source
        super().__init__(teachers=arguments.pop("teachers", "concat"))
        self._arguments = arguments
        try:
            if hasattr(source, "fit") and hasattr(source, "predict"):
                self._fit = partial(_fit_clone, _estimator(source, arguments))
            else:
                self._fit = partial(source, **arguments)
                inspect.signature(source).bind(None, None, **arguments)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"Can't use {self.name} as a method: {first_line(error)}. "
                "Give a name, a Method, a function of (features, labels) or a scikit-learn estimator."
            ) from error

    def __repr__(self) -> str:
        return f"{self._source if hasattr(self._source, 'get_params') else self.name} {self._arguments} {self.teachers}"

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that a file can hold."""
        return {
            name: argument for name, argument in self._arguments.items() if type(argument) in (bool, int, float, str)
        }

    def _given(self) -> dict[str, Any]:
        return {**self._arguments, "teachers": self.teachers}

    def _checked(self, options: Any) -> dict[str, Any]:
        """Check `teachers`. The function or estimator checks the other options itself."""
        own = {name: value for name, value in as_table(options, self.name).items() if name == "teachers"}
        return dict(options) | super()._checked(own)

    def with_options(self, **options: Any) -> "External":
        return External(self._source, self._given() | options)

    def with_defaults(self, *layers: Mapping[str, Any]) -> "External":
        found = {name: value for layer in layers for name, value in layer.items()}
        return External(self._source, found | self._given())

    def fit(self, task: Task) -> Any:
        return self._fit(readable(task.features), readable(task.labels))


def _estimator(source: Any, arguments: dict[str, Any]) -> Any:
    from sklearn.base import clone

    if isinstance(source, type):
        return source(**arguments)
    return clone(source).set_params(**arguments) if arguments else source


def _fit_clone(estimator: Any, features: Any, labels: Any) -> Any:
    from sklearn.base import clone

    fitted = clone(estimator, safe=False)
    fitted.fit(features.numpy(force=True), labels.numpy(force=True))
    return fitted
