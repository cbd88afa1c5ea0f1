"""MOKD's pictures of one task: the support set's similarities before and after, and test power over the grid."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from url_models.backbones.checks import require_finite
from url_models.classifier.head import Features, feature_matrices
from url_models.classifier.labels.targets import numbered_labels
from url_models.methods.fitting import combined
from url_models.methods.heads.mokd import Mokd
from url_models.methods.task import Task
from url_models.storage.reader import PathLike
from url_models.storage.writer import claim, write_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Diagnostics:
    """What MOKD does to one support set, as `diagnose` finds it.

    Attributes:
        before: (n, n) cosine similarities, with the rows sorted by class.
        after: The same after adaptation.
        scales: The bandwidth grid.
        power: The test power at each scale.

    Examples:
        >>> import torch, url_models as um
        >>> found = um.diagnose(torch.randn(12, 8), torch.arange(12) % 3)
        >>> found.before.shape, found.power.shape
        ((12, 12), (15,))
    """

    before: np.ndarray
    after: np.ndarray
    scales: np.ndarray
    power: np.ndarray

    def as_json(self) -> dict[str, Any]:
        return {field.name: np.round(getattr(self, field.name), 4).tolist() for field in fields(self)}

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Draw the two matrices and the power, and save the figure at `path` if one is given."""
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


def diagnose(features: Features, labels: Any, **options: Any) -> Diagnostics:
    """Fit MOKD on a support set, and keep what shows how it did.

    Args:
        features: (n, d), or a list with one such matrix for each teacher.
        labels: Any n integers or strings.
        **options: Those of `mokd`.

    Returns:
        `Diagnostics`, whose `plot` draws them.

    Examples:
        >>> import torch, url_models as um
        >>> found = um.diagnose(torch.randn(12, 8), torch.arange(12) % 3)
        >>> figure = found.plot("mokd.png")
    """
    x = combined(feature_matrices(features)).detach()
    classes, numbers = numbered_labels(labels, len(x), x.device)
    require_finite(x, "The features")
    return Diagnostics(**Mokd(**options).diagnostics(Task(x, numbers, len(classes))))
