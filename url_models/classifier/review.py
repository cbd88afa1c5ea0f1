"""What would improve a classifier: labels to check, copies to remove, and images to label."""

import base64
import io
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from url_models.classifier.duplicates import image_groups, with_groups
from url_models.classifier.estimate import AccuracyEstimate, HeldOut, held_out
from url_models.classifier.fitted import Fitted
from url_models.classifier.previews import Previews
from url_models.data.images import IMAGE_SUFFIXES
from url_models.errors import UserError, warn
from url_models.methods.auto import Whitening
from url_models.methods.auto.unlabelled import similarities, thinned_by_class
from url_models.methods.auto.views import Views, blended
from url_models.methods.base import Task
from url_models.storage.pages import rendered
from url_models.storage.reader import PathLike
from url_models.storage.writer import claim, write_text

_TO_LABEL = 24
_SUSPICIOUS_ODDS = 2  # of the predicted class against the label


class Example(NamedTuple):
    """One image of a review. `predicted` and its `probability` come from a head that was not fitted on it."""

    name: str
    label: Any
    predicted: Any
    probability: float | None
    thumbnail: Image.Image


@dataclass
class Review:
    """What `FewShotClassifier.review` found. Each image has a `name`, `label`, `predicted` and `probability`.

    Attributes:
        classes: The labels.
        counts: How many examples each class has.
        estimate: The classifier's `estimate_`.
        confusion: (classes, classes): how many held-out examples of the row's class got the column's.
        wrong_labels: Examples that look like another class, the likeliest mistake first.
        duplicates: Groups of examples that are copies or near-duplicates of each other.
        to_label: Unlabelled images that are uncertain and stand for many others, the most useful first.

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
    _judge: str = field(repr=False)
    _lacking: str = field(repr=False)
    _inputs: list[str] = field(repr=False)

    def save(self, path: PathLike) -> Path:
        """Write it to `path` as one self-contained HTML page, and return that path."""
        out = claim(path, "review", self._inputs)
        if out.suffix.lower() in IMAGE_SUFFIXES:
            raise UserError(f"The review is a page, and {out} names an image. Give a name that ends in .html.")
        pairs = zip(*np.nonzero(self.confusion), strict=True)
        mistakes = sorted(((int(self.confusion[a, b]), a, b) for a, b in pairs if a != b), reverse=True)
        write_text(
            out,
            rendered(
                "classifier/review.html",
                review=self,
                judge=self._judge,
                lacking=self._lacking,
                mistakes=mistakes,
                source=_source,
            ),
        )
        return out


def _source(thumbnail: Image.Image) -> str:
    thumbnail.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def reviewed(fitted: Fitted, inputs: list[str], unlabelled: tuple[Tensor, Previews] | None = None) -> Review:
    support, keys, sketches, previews = fitted.examples("be reviewed")
    labels, classes, numbers = support.labels, fitted.classes.tolist(), support.labels.tolist()
    alike = image_groups(support, keys, sketches)
    task, lacking = with_groups(support._replace(unlabelled=None), alike), ""
    if lost := previews.names.count(""):
        lacking = (
            f"{lost} of the {len(numbers)} examples are shown by number, with no name or picture. Those are in the "
            "file that is saved beside the classifier, whose name ends in .private. It is missing, or is another's."
        )
        warn(lacking)
    judge = Whitening() if fitted.tuned else fitted.method  # five more runs of tuning would take too long
    found = held_out(judge, task)
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (labels[found.rows].tolist(), found.predicted.tolist()), 1)

    def example(row: int, predicted: Any = None, probability: float | None = None) -> Example:
        name = previews.names[row] or f"example {row}"
        return Example(name, classes[numbers[row]], predicted, probability, previews.thumbnail(row))

    groups, counts = defaultdict(list), Counter(numbers)
    for row, group in enumerate(alike.tolist()):
        groups[group].append(row)
    return Review(
        classes=classes,
        counts=[counts[number] for number in range(len(classes))],
        estimate=fitted.estimate,
        confusion=confusion,
        wrong_labels=[example(row, classes[number], chance) for row, number, chance in _suspects(found)],
        duplicates=[[example(row) for row in rows] for rows in groups.values() if len(rows) > 1],
        to_label=_to_label(task, *unlabelled, classes) if unlabelled else [],
        _judge=judge.name,
        _lacking=lacking,
        _inputs=inputs,
    )


def _suspects(found: HeldOut) -> list[tuple[int, int, float]]:
    """Return each suspect example's row, predicted class and confidence."""
    odds = found.confidence / found.label_probability
    order = odds.argsort(descending=True, stable=True)[: int((odds >= _SUSPICIOUS_ODDS).sum())]
    return list(
        zip(*(source[order].tolist() for source in (found.rows, found.predicted, found.confidence)), strict=True)
    )


def _to_label(task: Task, rows: Tensor, previews: Previews, classes: list[Any]) -> list[Example]:
    views = Views(task.rows(task.distinct()))
    labelled = len((task := thinned_by_class(views.task)).labels)
    confidence, predicted = blended(views.heads()).logits(rows).softmax(1).max(1)
    alike = similarities(views, views.split(torch.cat([task.features, rows])))[labelled:]
    chosen = most_useful(alike[:, labelled:], covered=alike[:, :labelled].amax(1), doubt=1 - confidence)
    return [
        Example(
            previews.names[row], None, classes[int(predicted[row])], float(confidence[row]), previews.thumbnail(row)
        )
        for row in chosen
    ]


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
