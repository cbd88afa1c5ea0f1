"""What would improve a classifier: labels to check, examples to label, and copies to remove."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from url_models.classifier.duplicates import example_groups, with_groups
from url_models.classifier.estimate import AccuracyEstimate, held_out, held_out_sets
from url_models.classifier.examples import Examples
from url_models.classifier.fitted import Fitted, fitter_for
from url_models.classifier.review_page import Context, write_page
from url_models.classifier.sources import Source
from url_models.errors import warn
from url_models.methods.auto import Whitening
from url_models.methods.auto.unlabelled import similarities, thinned_by_class
from url_models.methods.auto.views import Views, blended
from url_models.methods.base import Method, Task
from url_models.storage.reader import PathLike

_TO_LABEL = 24
_SUSPICIOUS_ODDS = 2  # of the predicted class against the label


class Example(NamedTuple):
    """One image or text of a review. `predicted` and its `probability` come from a head that was not fitted on it."""

    name: str
    label: Any
    predicted: Any
    probability: float | None
    thumbnail: Image.Image | None
    key: int
    path: str


class Finding(NamedTuple):
    """What a head makes of one row. With several labels each, `predicted` lists the numbers of those that it gives."""

    row: int
    predicted: Any
    probability: float


@dataclass
class Review:
    """What a classifier's `review` found. Each example has a `name`, `label`, `predicted` and `probability`.

    With several labels for each example, `label` and `predicted` are lists.

    Attributes:
        classes: The labels.
        counts: How many examples each class has.
        estimate: The classifier's `estimate_`.
        confusion: (classes, classes): how many held-out examples of the row's class got the column's. With several
            labels each, that is off the diagonal only where the row's was missed and the column's wrongly given.
        wrong_labels: Examples that look like another class, the likeliest mistake first.
        duplicates: Groups of examples that are copies or near-duplicates of each other.
        to_label: Unlabelled ones that are uncertain and stand for many others, the most useful first.
        examples: All the labelled ones.

    Examples:
        >>> import url_models as um
        >>> review = um.FewShotClassifier().fit("support/").review("new/")
        >>> review.save("review.html").name
        'review.html'
    """

    classes: list[Any]
    counts: list[int]
    estimate: AccuracyEstimate | None
    confusion: np.ndarray
    wrong_labels: list[Example]
    duplicates: list[list[Example]]
    to_label: list[Example]
    examples: list[Example] = field(repr=False)
    _context: Context = field(repr=False)

    def save(self, path: PathLike) -> Path:
        """Write it to `path` as one self-contained HTML page, which saves corrections for `add`. Return that path."""
        return write_page(path, self, self._context)


def reviewed(
    fitted: Fitted, source: Source, inputs: list[str], unlabelled: tuple[Examples, list[Any]] | None = None
) -> Review:
    """Judge each example by a head that was fitted without it. `unlabelled` has more, with the items they came from."""
    examples, classes = fitted.examples("be reviewed"), np.asarray(fitted.classes)
    assert fitted.support is not None
    alike = example_groups(fitted.support, examples.keys, examples.sketches)
    task = with_groups(fitted.support._replace(unlabelled=None), alike)
    method = Whitening() if fitted.tuned else fitted.method  # five more runs of tuning would take too long
    confusion, suspects = (_judged_sets if fitted.multi_label else _judged)(
        fitter_for(method, task, fitted.names), task
    )

    def example(among: Examples, row: int, predicted: Any = None, probability: float | None = None) -> Example:
        previews, label = among.previews, among.labels[row : row + 1].tolist()[0]
        return Example(
            name=previews.names[row] or f"example {row}",
            label=list(label) if isinstance(label, tuple) else label,
            predicted=None if predicted is None else classes[[predicted]].tolist()[0],
            probability=probability,
            thumbnail=previews.thumbnail(row),
            key=int(among.keys[row]),
            path=previews.paths[row],
        )

    everyone, groups = [example(examples, row) for row in range(len(examples))], defaultdict(list)
    for row, group in enumerate(alike.tolist()):
        groups[group].append(everyone[row])
    to_label, originals = [], {}
    if unlabelled:
        pool, items = unlabelled
        fresh = _first_of_each(pool.keys.tolist(), but=set(examples.keys.tolist()))
        for place, *answer in _to_label(fitted, task, pool.rows[fresh]) if fresh else ():
            to_label.append(example(pool, fresh[place], *answer))
            originals[to_label[-1].key] = items[fresh[place]]
    counts = task.labels.sum(0) if fitted.multi_label else task.labels.bincount(minlength=len(classes))
    return Review(
        classes=classes.tolist(),
        counts=counts.tolist(),
        estimate=fitted.estimate,
        confusion=confusion,
        wrong_labels=[example(examples, *suspect) for suspect in suspects],
        duplicates=[group for group in groups.values() if len(group) > 1],
        to_label=to_label,
        examples=everyone,
        _context=Context(source, fitted.multi_label, _lacking(examples), inputs, originals),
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


def _judged(method: Method, task: Task) -> tuple[np.ndarray, list[Finding]]:
    """Return the confusion matrix, and the suspect examples."""
    found, confusion = held_out(method, task), np.zeros((task.classes, task.classes), int)
    np.add.at(confusion, (task.labels[found.rows].tolist(), found.predicted.tolist()), 1)
    order = _most_suspect(found.confidence / found.label_probability)
    columns = (column[order].tolist() for column in (found.rows, found.predicted, found.confidence))
    return confusion, list(map(Finding, *columns))


def _judged_sets(method: Method, task: Task) -> tuple[np.ndarray, list[Finding]]:
    """Do the same for several labels each. An example is as suspect as the label that is most surely disputed."""
    rows, probabilities, given = held_out_sets(method, task)
    truth = task.labels[rows]
    confusion = (truth & ~given).float().T @ (given & ~truth).float() + (truth & given).sum(0).diag()
    against = torch.where(truth, 1 - probabilities, probabilities) * (truth != given)
    sure = against.amax(1)
    return confusion.long().numpy(force=True), [
        Finding(int(rows[place]), given[place].nonzero()[:, 0].numpy(force=True), float(sure[place]))
        for place in _most_suspect(sure / (1 - sure))
    ]


def _most_suspect(odds: Tensor) -> Tensor:
    return odds.argsort(descending=True, stable=True)[: int((odds >= _SUSPICIOUS_ODDS).sum())]


def _to_label(fitted: Fitted, task: Task, rows: Tensor) -> list[Finding]:
    task = task.rows(task.distinct())
    if fitted.multi_label or fitted.names:
        probabilities = torch.from_numpy(fitted.probabilities(rows)).to(rows)
        finals = functional.normalize(torch.cat([task.features, rows])[:, : rows.shape[1] - sum(task.views)])
        directions, labelled = functional.normalize(finals - finals.mean(0)), len(task.labels)
        alike = directions[labelled:] @ directions.T
    else:
        views = Views(task)
        labelled = len((task := thinned_by_class(task)).labels)
        probabilities = blended(views.heads()).logits(rows).softmax(1)
        alike = similarities(views, views.split(torch.cat([task.features, rows])))[labelled:]
    confidence, best = probabilities.max(1)
    predicted: Any = best.tolist()
    if fitted.multi_label:  # as sure as its least sure label
        given = probabilities >= rows.new_tensor(fitted.thresholds)
        confidence = torch.where(given, probabilities, 1 - probabilities).amin(1)
        predicted = list(map(np.flatnonzero, given.numpy(force=True)))
    covered = alike[:, :labelled].amax(1) if labelled else torch.zeros_like(confidence)
    chosen = most_useful(alike[:, labelled:], covered, doubt=1 - confidence)
    return [Finding(row, predicted[row], float(confidence[row])) for row in chosen]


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
