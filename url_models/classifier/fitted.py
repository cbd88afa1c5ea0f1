"""What both classifiers hold once they are fitted, and how they answer from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from url_models.adaptation.method import Method
from url_models.adaptation.task import Scorer, Task
from url_models.classifier.duplicates import distinct
from url_models.classifier.estimate import AccuracyEstimate, cross_validate
from url_models.classifier.familiarity import Familiarity
from url_models.errors import UserError, warn
from url_models.limits import require_within
from url_models.methods.whitened import Whitening
from url_models.schema import or_none

_SCORER = {"kind": str}
SCHEMA = {
    "scorer": _SCORER,
    "classes": [str | int | float],
    "estimate": or_none(lambda found: isinstance(found, tuple) and len(found) == 4),
    "familiarity?": {"scorer": _SCORER, "scores": Tensor, "is_calibrated": bool},
}


@dataclass
class Fitted:
    scorer: Scorer
    classes: np.ndarray
    estimate: AccuracyEstimate | None
    familiarity: Familiarity | None  # files of formats 1 to 3 have none

    @staticmethod
    def of(method: Method, task: Task, originals: Tensor, classes: np.ndarray, tuned: Scorer | None = None) -> "Fitted":
        """`tuned` is the scorer of a method that needs images.

        Copies would vouch for each other wherever an example is left out, so there only one of them is kept.
        """
        unique = task.rows(distinct(originals, task.labels))
        scorer = tuned or method.fit_many([unique if isinstance(method, Whitening) else task])[0]
        method.vetted(scorer)
        unique = unique._replace(unlabelled=None)
        return Fitted(scorer, classes, None if tuned else cross_validate(method, unique), Familiarity.of(unique))

    def probabilities(self, rows: Tensor) -> np.ndarray:
        return self.scorer.logits(rows).double().softmax(1).numpy(force=True)

    def require_answers(self, row: Tensor) -> None:
        if self.scorer(row).shape != (1, len(self.classes)):
            raise ValueError("its head does not match its classes")

    def calibrated(self) -> Familiarity:
        """Its familiarity, with any reason not to rely on it."""
        if self.familiarity is None:
            raise UserError(
                "This classifier was saved without its support set, so it has no familiarity. Fit it again."
            )
        if not self.familiarity.is_calibrated:
            warn("Familiarity is too generous with one example of each class. Give the classes 2 or more.")
        return self.familiarity

    def require_free(self, unknown: Any, threshold: float) -> None:
        require_within("threshold", threshold, 0, 1)
        if unknown in self.classes.tolist():
            raise UserError(f"{unknown!r} is one of the classes, so it can't stand for none of them. Give another.")

    def or_unknown(self, best: np.ndarray, refused: np.ndarray, unknown: Any) -> np.ndarray:
        """The labels of the `best` columns, with `unknown` where `refused`. Numbers are never turned into text."""
        alike = isinstance(unknown, str) == (self.classes.dtype.kind == "U") and self.classes.dtype.kind != "b"
        labels = np.append(self.classes, unknown) if alike else np.array([*self.classes.tolist(), unknown], object)
        return labels[np.where(refused, len(self.classes), best)]

    def state(self, method: Method) -> dict[str, Any]:
        """The keys of `SCHEMA`."""
        classes = self.classes.tolist()
        if not all(type(each) in (str, int, float, bool) for each in classes):
            raise UserError("Only labels that are strings or numbers can be saved.")
        if odd := [name for name, value in self.scorer.state().items() if not _is_plain(value)]:
            raise UserError(
                f"Can't save the field {odd[0]} of {method.name}'s scorer. Make it a tensor or a plain value."
            )
        state = {"scorer": self.scorer.state(), "classes": classes, "estimate": self.estimate and tuple(self.estimate)}
        if self.familiarity:
            state["familiarity"] = vars(self.familiarity) | {"scorer": self.familiarity.scorer.state()}
        return state

    @staticmethod
    def from_state(state: dict[str, Any], method: Method, device: torch.device) -> "Fitted":
        familiarity = None
        if stored := state.get("familiarity"):
            scorer = Scorer.from_state(stored["scorer"], device)
            familiarity = Familiarity(scorer, stored["scores"].to(device), stored["is_calibrated"])
        estimate = state["estimate"] and AccuracyEstimate(*state["estimate"])
        return Fitted(method.restored(state["scorer"], device), np.array(state["classes"]), estimate, familiarity)


def _is_plain(value: Any) -> bool:
    """Whether it loads again without pickled code."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) or type(value) in (type(None), bool, int, float, str)
