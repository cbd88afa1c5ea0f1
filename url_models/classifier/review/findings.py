"""What would improve a classifier: labels to check, examples to label, and copies to remove."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from url_models.classifier.fit.estimate import AccuracyEstimate, folds
from url_models.classifier.fit.examples import Examples
from url_models.classifier.fit.fitted import Fitted, fitter_for
from url_models.classifier.fit.near_duplicates import example_groups, with_groups
from url_models.classifier.labels.spelling import Label
from url_models.classifier.labels.targets import Targets
from url_models.classifier.source import Item
from url_models.errors import warn
from url_models.methods.auto import Whitening
from url_models.methods.auto.unlabelled import similarities, thinned_by_class
from url_models.methods.auto.views import Views, blended
from url_models.methods.base import Method
from url_models.methods.task import Task

_TO_LABEL = 24
_SUSPICIOUS_ODDS = 2  # of the predicted class against the label


class Example(NamedTuple):
    """One image or text of a review. `predicted` and its `probability` come from a head that was not fitted on it."""

    name: str
    label: Label | list[Label] | None
    predicted: Label | list[Label] | None
    probability: float | None
    thumbnail: Image.Image | None
    key: int
    path: str


class Pool(NamedTuple):
    """Unlabelled examples, and the items that they came from."""

    examples: Examples
    items: list[Item]


class _Answer(NamedTuple):
    row: int
    given: Tensor  # (classes,) booleans
    probability: float


@dataclass
class Findings:
    """`Review` describes the public fields."""

    classes: list[Label]
    counts: list[int]
    estimate: AccuracyEstimate | None
    confusion: np.ndarray
    missed: np.ndarray
    added: np.ndarray
    wrong_labels: list[Example]
    duplicates: list[list[Example]]
    to_label: list[Example]
    examples: list[Example] = field(repr=False)
    _targets: Targets = field(repr=False)
    _lacking: str = field(repr=False)  # a warning, if the private file is missing
    _originals: dict[int, Item] = field(repr=False)  # of `to_label`, by key


def findings(fitted: Fitted, pool: Pool | None) -> Findings:
    """Judge each example by a head that was fitted without it, and choose what to label of the pool."""
    examples, targets = fitted.examples_to("be reviewed"), fitted.targets
    classes, task = examples.task(fitted.declared or ())
    alike = example_groups(task, examples.keys, examples.sketches)
    task = with_groups(task._replace(unlabelled=None), alike)
    method = Whitening() if fitted.tuned else fitted.method  # five more runs of tuning would take too long
    fitter = fitter_for(method, targets, fitted.names)
    confusion, (missed, added), suspects = _judged(fitter, task, targets)

    def example(among: Examples, row: int, given: Tensor | None = None, probability: float | None = None) -> Example:
        previews = among.previews
        return Example(
            name=previews.names[row] or f"example {row}",
            label=plain(among.labels[row : row + 1]) if among is examples else None,
            predicted=None if given is None else plain(targets.from_table(given[None], classes)),
            probability=probability,
            thumbnail=previews.thumbnail(row),
            key=int(among.keys[row]),
            path=previews.paths[row],
        )

    def plain(labels: np.ndarray) -> Label | list[Label]:
        label = labels.tolist()[0]
        return list(label) if isinstance(label, tuple) else label

    everyone, groups = [example(examples, row) for row in range(len(examples))], defaultdict(list)
    for row, group in enumerate(alike.tolist()):
        groups[group].append(everyone[row])
    to_label, originals = [], {}
    if pool and (fresh := _first_of_each(pool.examples.keys.tolist(), but=set(examples.keys.tolist()))):
        for place, given, probability in _to_label(fitted, task, pool.examples.rows[fresh], by_auto=fitter is method):
            to_label.append(example(pool.examples, fresh[place], given, probability))
            originals[to_label[-1].key] = pool.items[fresh[place]]
    return Findings(
        classes=classes.tolist(),
        counts=targets.table(task.labels, len(classes)).sum(0).tolist(),
        estimate=fitted.estimate,
        confusion=confusion,
        missed=missed,
        added=added,
        wrong_labels=[example(examples, *suspect) for suspect in suspects],
        duplicates=[group for group in groups.values() if len(group) > 1],
        to_label=to_label,
        examples=everyone,
        _targets=targets,
        _lacking=_lacking(examples),
        _originals=originals,
    )


def _lacking(examples: Examples) -> str:
    if not (lost := examples.previews.names.count("")):
        return ""
    lacking = (
        f"{lost} of the {len(examples)} examples are shown by number, with no name or picture. Those are in the "
        "file that is saved beside the classifier, whose name ends in .private. It is missing, or is another's."
    )
    warn(lacking)
    return lacking


def _first_of_each(keys: list[int], but: set[int]) -> list[int]:
    firsts = {key: row for row, key in reversed(list(enumerate(keys))) if key not in but}
    return sorted(firsts.values())


def _judged(method: Method, task: Task, targets: Targets) -> tuple[np.ndarray, np.ndarray, list[_Answer]]:
    """Return the confusion matrix, how often each label was missed and added, and the suspects, the worst first."""
    confusion, suspects = np.zeros((task.classes, task.classes), int), []
    errors = np.zeros((2, task.classes), int)
    for rows, probabilities, given, truth in folds(method, task, targets):
        errors += torch.stack([truth & ~given, given & ~truth]).sum(1).numpy(force=True)
        mistakes = (truth & ~given).float().T @ (given & ~truth).float()
        confusion += (mistakes + (truth & given).sum(0).diag()).long().numpy(force=True)
        odds, sure = targets.dispute(probabilities, given, truth)
        places = (odds >= _SUSPICIOUS_ODDS).nonzero()[:, 0].tolist()
        suspects += [(float(odds[at]), _Answer(int(rows[at]), given[at], float(sure[at]))) for at in places]
    return confusion, errors, [answer for _, answer in sorted(suspects, key=lambda pair: -pair[0])]


def _to_label(fitted: Fitted, task: Task, rows: Tensor, by_auto: bool) -> list[_Answer]:
    """With `by_auto`, doubt and likeness are `auto`'s. Otherwise they are the fit's own, and the final features'."""
    task, targets = task.rows(task.distinct()), fitted.targets
    if by_auto:
        views = Views(task)
        labelled, scorer = len((task := thinned_by_class(task)).labels), blended(views.heads())
        alike = similarities(views, views.split(torch.cat([task.features, rows])))[labelled:]
    else:
        finals = functional.normalize(torch.cat([task.features, rows])[:, : rows.shape[1] - sum(task.views)])
        directions, labelled = functional.normalize(finals - finals.mean(0)), len(task.labels)
        alike = directions[labelled:] @ directions.T
    probabilities = targets.probabilities((scorer if by_auto else fitted.scorer).logits(rows))
    given = targets.decided(probabilities, fitted.scorer)
    confidence = targets.confidence(probabilities, given)
    covered = alike[:, :labelled].amax(1) if labelled else torch.zeros_like(confidence)
    chosen = most_useful(alike[:, labelled:], covered, doubt=1 - confidence)
    return [_Answer(row, given[row], float(confidence[row])) for row in chosen]


def most_useful(alike: Tensor, covered: Tensor, doubt: Tensor) -> list[int]:
    """Choose, greedily, the rows that bring a labelled neighbour nearest to the most doubtful rows.

    `alike` has their (m, m) similarities, and `covered` each one's similarity to its nearest labelled row.
    """
    chosen: list[int] = []
    for _ in range(min(_TO_LABEL, len(alike))):
        gains = (alike - covered).clamp_min(0) @ doubt
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = torch.maximum(covered, alike[chosen[-1]])
    return chosen
