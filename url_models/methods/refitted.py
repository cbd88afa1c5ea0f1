"""A scorer around whatever a caller's own method has fitted."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from url_models.errors import UserError
from url_models.methods.task import Scorer, Task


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


def as_scorer(task: Task, fit: Any) -> Scorer:
    return fit if isinstance(fit, Scorer) else Refitted.of(task, fit)
