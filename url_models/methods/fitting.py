"""Running any method on a support set: the rows that it sees, its fit, and the checks on the result."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.backbones.embedder import Embedding
from url_models.data.domain import Pixels
from url_models.errors import UserError, warn
from url_models.methods.base import Method
from url_models.methods.refitted import as_scorer
from url_models.methods.task import Scorer, Task


def combined(features: Sequence[Tensor], how: str = "concat") -> Tensor:
    """Join several teachers' features. Each one's rows are normalised first, so that none leads by its scale."""
    if len(features) == 1:
        return features[0]
    normalised = [functional.normalize(rows) for rows in features]
    return torch.stack(normalised).sum(0) if how == "sum" else torch.cat(normalised, 1)


def rows_for(method: Method, embeddings: Sequence[Embedding]) -> Tensor:
    """Return the one matrix that the method's `fit` and scorer take, from each backbone's embedding of some images."""
    rows = combined([embedding.final for embedding in embeddings], method.teachers)
    views = _views_for(method, embeddings)
    return torch.cat([rows, *views], 1) if views else rows


def task_for(method: Method, embeddings: Sequence[Embedding], labels: Tensor, classes: int) -> Task:
    widths = tuple(embedding.final.shape[1] for embedding in embeddings)
    views = tuple(view.shape[1] for view in _views_for(method, embeddings))
    return Task(rows_for(method, embeddings), labels, classes, widths, views)


def _views_for(method: Method, embeddings: Sequence[Embedding]) -> list[Tensor]:
    return [view for embedding in embeddings for view in embedding.views if method.uses_views]


def fit_scorers(method: Method, tasks: Sequence[Task]) -> list[Scorer]:
    """Fit the method on each task, and wrap whatever is not a `Scorer` in one."""
    fits = zip(tasks, method.fit_many(tasks), strict=True)
    return [as_scorer(task, fit) for task, fit in fits]


def fit_scorer(method: Method, task: Task) -> Scorer:
    return fit_scorers(method, [task])[0]


@torch.inference_mode(False)
def tune_copy(
    method: Method, backbone: Backbone, images: Iterable[Pixels], labels: Tensor, classes: int
) -> tuple[Backbone, Scorer]:
    """Adapt a copy of the backbone to a support set, for a method that needs images."""
    batch = backbone.preprocess(images).to(backbone.device)
    tuned, scorer = method.tune(backbone.copy().eval().requires_grad_(False), batch, labels.clone(), classes)
    if not isinstance(scorer, Scorer):
        raise UserError(f"The `tune` of {method.name} must return a backbone and a Scorer, such as um.Centroids.")
    return tuned, scorer


def is_transductive(method: Method) -> bool:
    """Say whether `evaluate` gives the method each episode's queries as unlabelled rows."""
    return method.uses_unlabelled and bool(method.options.get("transductive"))


def diverged(method: Method, where: str = "") -> UserError:
    return UserError(f"The fit of {method.name} diverged{where}: its weights left the range of floats. Lower its lr.")


def check_fit(method: Method, scorer: Scorer) -> None:
    """Refuse a fit that diverged, and warn of one that went badly, before it is handed to the user."""
    if not scorer.is_sound():
        raise diverged(method)
    losses = getattr(scorer, "losses", None)
    if losses is not None and len(losses) and losses[-1] - losses[0] > losses[0].abs() + 0.1:
        warn(f"The loss of {method.name} rose from {losses[0]:.3g} to {losses[-1]:.3g} as it was fitted. Lower its lr.")
    if method._took_no_step(scorer):
        warn(f"{method.name} took no step, and is ncc: it needs 4 examples, and a class with 2 or more.")
