"""MOKD's pictures of one task: the support set's similarities before and after, and test power over the grid."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn import functional

import fastkernels as fk
from url_models.adaptation import projection
from url_models.adaptation.head import Features, feature_matrices, numbered_labels, require_finite
from url_models.adaptation.methods import Method
from url_models.adaptation.task import Task
from url_models.adaptation.teachers import combined
from url_models.files import PathLike
from url_models.outputs import claim, write_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Diagnostics:
    """Cosine similarities with the rows sorted by class, and the power at each value of the grid."""

    before: np.ndarray
    after: np.ndarray
    scales: np.ndarray
    power: np.ndarray

    def as_json(self) -> dict[str, Any]:
        return {field.name: np.round(getattr(self, field.name), 4).tolist() for field in fields(self)}

    def plot(self, path: PathLike | None = None) -> "Figure":
        from matplotlib.figure import Figure

        figure = Figure(figsize=(11, 3.4), layout="constrained")
        *panels, search = figure.subplots(1, 3)
        lowest = min(np.min(self.before), np.min(self.after))
        for axes, matrix, when in zip(panels, (self.before, self.after), ("before", "after"), strict=True):
            image = axes.imshow(matrix, "viridis", vmin=lowest, vmax=1, interpolation="nearest")
            axes.set(title=f"Similarity {when} MOKD", xlabel="Support images, by class", xticks=[], yticks=[])
        figure.colorbar(image, ax=panels, label="Cosine")
        search.semilogx(self.scales, self.power, "o-", markersize=4)
        if np.max(self.power) > 0:
            best = self.scales[np.argmax(self.power)]
            search.axvline(best, color="tab:red", linestyle=":", label=f"Best: {best:g}")
            search.legend()
        search.set(title="Test power", xlabel="Bandwidth scale", ylabel="HSIC / standard deviation")
        if path is not None:
            write_figure(claim(path, "picture"), figure)
        return figure


def diagnose_task(task: Task, method: Method, most_rows: int | None = None) -> Diagnostics:
    options = {**method.resolved().options, "history": False}
    fitted = projection.mokd([task], **options)[0]
    if not fitted.is_sound():
        raise method.diverged()
    weight = fitted.weight
    power = torch.zeros(len(fk.DEFAULT_SCALES))
    if projection.has_dependence(task):
        power = projection.search_grid(functional.normalize(task.features), task.labels, options["kernel"]).power
    order = task.labels.argsort(stable=True)
    if most_rows is not None:  # a few of each class show the blocks better than all of one
        labels = task.labels[order]
        place_in_class = torch.arange(len(order), device=order.device) - torch.searchsorted(labels, labels)
        order = order[place_in_class < max(8, most_rows // task.classes)][:most_rows]
    rows = task.features[order]
    before, after = (
        functional.normalize(each).double() for each in (rows, rows if weight is None else rows @ weight.T)
    )
    arrays = [each.numpy(force=True) for each in (before @ before.T, after @ after.T, power.double())]
    return Diagnostics(arrays[0], arrays[1], np.array(fk.DEFAULT_SCALES), arrays[2])


def diagnose(features: Features, labels: Any, **options: Any) -> Diagnostics:
    """Fit MOKD, with these options, on a support set, and keep what `plot` shows."""
    x = combined(feature_matrices(features)).detach()
    classes, numbers = numbered_labels(labels, len(x), x.device)
    require_finite(x, "The features")
    return diagnose_task(Task(x, numbers, len(classes)), Method.parse("mokd", **options))
