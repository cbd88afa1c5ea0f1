"""The types that every few-shot method is written with: a `Method` turns a `Task` into a `Scorer`."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_origin, get_type_hints

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.errors import UserError
from url_models.limits import MOST_METHOD_STEPS
from url_models.methods.registry import METHODS, is_built_in, method_class
from url_models.options import checked

ENTRIES_AT_ONCE = 1 << 21  # of a table over rows and classes. A larger one is worked through in parts
_QUERIES_AT_ONCE = 512


class Task(NamedTuple):
    """A support set, as a method's `fit` gets it.

    Attributes:
        features: (n, d).
        labels: (n,), from 0 to classes − 1. Each is present.
        classes: How many there are.
        widths: Of each teacher's features, where several lie side by side.
        views: The widths of the last columns, which hold earlier layers for a method that sets `uses_views`.
        unlabelled: (m, d) or None, for a method that sets `uses_unlabelled`.
        groups: (n,) numbers that near-duplicates within a class share, or None if there are none.
        crops: (n, k, width) final features of k crops of each image, or None. `FewShotClassifier` gives them to `auto`.

    Examples:
        >>> import torch, url_models as um
        >>> um.Task(torch.tensor([[1.0], [3.0], [5.0]]), torch.tensor([0, 0, 1]), 2).means().tolist()
        [[2.0], [5.0]]
    """

    features: Tensor
    labels: Tensor
    classes: int
    widths: tuple[int, ...] = ()
    views: tuple[int, ...] = ()
    unlabelled: Tensor | None = None
    groups: Tensor | None = None
    crops: Tensor | None = None

    def rows(self, chosen: Tensor) -> "Task":
        """Return the task with only these rows of the support set."""
        groups, crops = (None if part is None else part[chosen] for part in (self.groups, self.crops))
        return self._replace(features=self.features[chosen], labels=self.labels[chosen], groups=groups, crops=crops)

    def distinct(self) -> Tensor:
        """Return the first row of each group. Near-duplicates would vouch for each other if one were left out."""
        if self.groups is None:
            return torch.arange(len(self.labels), device=self.labels.device)
        return self.groups.new_tensor(np.sort(np.unique(self.groups.numpy(force=True), return_index=True)[1]))

    def membership(self) -> Tensor:
        """Return (classes, n) ones and zeros. Sums by a product with them have a fixed order on every device."""
        return self.features.new_zeros(self.classes, len(self.labels)).scatter_(0, self.labels[None], 1)

    def means(self) -> Tensor:
        """Return each class's mean, as (classes, d)."""
        if self.classes * len(self.labels) > ENTRIES_AT_ONCE:  # a class at a time, in the same fixed order
            by_class = self.features[self.labels.argsort(stable=True)].split(self.labels.bincount().tolist())
            return torch.stack([rows.mean(0) for rows in by_class])
        membership = self.membership()
        return membership @ self.features / membership.sum(1, keepdim=True)


def widened(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


class Lesson(NamedTuple):
    """One domain's training episode: images for a method that needs them, and otherwise features.

    Attributes:
        support: (n, 3, h, w) or (n, d). For a method that draws batches, the batch.
        labels: (n,), from 0 to classes − 1. In a batch, they are the domain's own.
        query: Like `support`, or empty beside a batch.
        query_labels: One for each query.
        classes: How many there are.
        domain: Its place among the training domains.
        widths: As in `Task`.
        step: Of the run.
        chance: That a task is from this domain.

    Examples:
        >>> import torch, url_models as um
        >>> um.Lesson(torch.eye(2), torch.arange(2), torch.ones(1, 2), torch.tensor([0]), 2, domain=0).task().classes
        2
    """

    support: Tensor
    labels: Tensor
    query: Tensor
    query_labels: Tensor
    classes: int
    domain: int
    widths: tuple[int, ...] = ()
    step: int = 0
    chance: float = 1.0

    def task(self) -> Task:
        return Task(self.support, self.labels, self.classes, self.widths)


@dataclass
class Scorer:
    """Maps (n, d) features to (n, classes) logits.

    A subclass is a dataclass with a `__call__`. Its fields are tensors or plain values, so a classifier can store it.

    Examples:
        >>> import dataclasses, torch, url_models as um
        >>> @dataclasses.dataclass
        ... class Products(um.Scorer):
        ...     means: torch.Tensor
        ...
        ...     def __call__(self, query):
        ...         return query @ self.means.T
        >>> Products(torch.eye(3)).logits(torch.ones(5, 3)).shape
        torch.Size([5, 3])
    """

    kinds: ClassVar[dict[str, type["Scorer"]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        cls.kind = kind or f"own {cls.__name__}"
        Scorer.kinds[cls.kind] = cls

    def __call__(self, query: Tensor) -> Tensor:
        raise NotImplementedError

    def logits(self, query: Tensor) -> Tensor:
        """Call the scorer on any number of rows, in memory that grows with the result alone."""
        return torch.cat([self(rows) for rows in query.split(_QUERIES_AT_ONCE)])

    def logits_by_step(self, query: Tensor) -> Tensor:
        """Return (steps, n, classes) logits: after each step of a fit that kept its history, or else after the last."""
        return self.logits(query)[None]

    def predictions_by_step(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """Return (steps, n) labels, and whether they can be trusted."""
        logits = self.logits_by_step(query)
        return logits.argmax(-1), self.is_sound() & ~logits.isnan().any() & logits.amax(-1).isfinite().all()

    def is_sound(self) -> Tensor:
        """Say whether the fit stayed in range.

        A norm overflows long before its entries do, and every cosine is then 0.
        """
        tensors = [value for value in vars(self).values() if isinstance(value, Tensor) and value.is_floating_point()]
        inner = [value.is_sound() for value in vars(self).values() if isinstance(value, Scorer)]
        return torch.stack([tensor.norm().isfinite() for tensor in tensors] + inner or [torch.tensor(True)]).all()

    def state(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {"kind": self.kind} | {
            name: value.state() if isinstance(value, Scorer) else value for name, value in values.items()
        }

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Scorer":
        for name in METHODS:
            method_class(name)  # importing a method registers its scorers
        values = {
            name: Scorer.from_state(value) if isinstance(value, dict) and value.get("kind") in Scorer.kinds else value
            for name, value in state.items()
            if name != "kind"
        }
        return Scorer.kinds[state["kind"]](**values)


class EvaluationSetting(NamedTuple):
    """What a paper's test-time options depend on."""

    domain: str
    seen: bool  # whether the backbone was trained on the domain
    shots: int | None  # None where they vary


class Scheduled(NamedTuple):
    optimiser: torch.optim.Optimizer
    rate: Callable[[int], float]  # at each step, from 0


class Method:
    """A few-shot method. A subclass works in `fit_head`, `FewShotClassifier`, `evaluate` and `train`.

    It writes `fit` or, with `needs_images`, `tune`. To be trained, it also sets `training`, and may write `new_state`
    and `episode_loss`.

    Args:
        **options: Values for its annotated class attributes, which are checked. They can also follow its name, as in
            `"mine:power=1"`.

    Examples:
        >>> import torch, url_models as um
        >>> class Distances(um.Method):
        ...     power: float = 2.0
        ...
        ...     def fit(self, task):
        ...         return lambda query: -torch.cdist(query, task.means(), self.power)
        >>> um.fit_head(torch.eye(3), ["a", "b", "c"], Distances(power=1)).predict(torch.eye(3)[1:]).tolist()
        ['b', 'c']
    """

    name: str = "Method"  # the class's own, unless it sets another
    needs_images: bool = False  # `tune` is called, and not `fit`
    needs_teachers: bool = False  # two backbones or more, side by side
    sees_queries_together: bool = False  # so the tuned backbone gets an episode's queries as one batch
    uses_views: bool = False  # where there are images, `Task.features` ends with the backbone's earlier layers
    uses_unlabelled: bool = False  # it learns from `Task.unlabelled`
    teachers: Literal["concat", "sum", "best"] = "concat"  # how several backbones' features are used

    # Its defaults for the settings of `train`, laid out as in a config file, with any of its own under `options`.
    # None means that it has nothing to train.
    training: ClassVar[Mapping[str, Any] | None] = None
    trains_backbone: bool = False  # otherwise the backbone is frozen, and must be given trained
    draws: Literal["episodes", "batches"] = "episodes"
    fixed_by_training: ClassVar[tuple[str, ...]] = ()  # the options that shape its state
    state: Any = None  # the module from `new_state`
    domains: Mapping[str, int] = {}  # each training domain's number of classes

    _sums_tasks = False  # a step's loss is the sum over its tasks, and not their mean
    _tests_with_state = True  # otherwise its state serves only in training

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __init__(self, **options: Any) -> None:
        vars(self).update(self._checked(options))

    def __repr__(self) -> str:
        return ":".join([self.name, *(f"{name}={value}" for name, value in self._given().items())])

    # Fitting on one task.

    def fit(self, task: Task) -> Any:
        """Return a `Scorer`, a function from (n, d) queries to (n, classes) logits, or anything with a `predict`."""
        raise UserError(f"{self.name} has no `fit`. Write one, or set `needs_images` and write `tune`.")

    def fit_many(self, tasks: Sequence[Task]) -> Sequence[Any]:
        """Call `fit` on each task. Override it if the method is faster on several at once."""
        return [self.fit(task) for task in tasks]

    def tune(self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int) -> tuple[Backbone, Any]:
        """Adapt to the preprocessed support `images`. Return the backbone for the queries, and a `Scorer` for it.

        `backbone` is a frozen copy, except in training, where it must not be changed in place.
        """
        raise UserError(f"{self.name} needs images, but has no `tune`. Write one.")

    def blank_tuned(self, backbone: Backbone) -> Backbone:
        """Return a copy with the layers that `tune` gives, for a stored classifier's weights to be loaded into."""
        return backbone.copy()

    def require_suitable(self, backbones: Sequence[Backbone]) -> None:
        """Raise a `UserError`, before any work, if the method can't use these backbones."""
        self._require_widths([backbone.width() for backbone in backbones] if len(backbones) > 1 else [0])

    def paper_options(self, setting: EvaluationSetting) -> dict[str, Any]:
        """Return the options that `evaluate --preset paper` gives the method."""
        return {}

    # Training.

    def new_state(self, backbones: Sequence[Backbone]) -> nn.Module | None:
        """Build what the method learns beside the backbone. It is stored under the method's name."""
        return None

    def episode_loss(self, backbone: Backbone, episode: Lesson) -> Tensor:
        """Return the loss of one training episode: by default, the queries' cross-entropy."""
        from url_models.methods.fitting import fit_scorer  # which imports this module

        if self.needs_images:
            tuned, scorer = self.tune(backbone, episode.support, episode.labels, episode.classes)
            return functional.cross_entropy(scorer(tuned(episode.query)), episode.query_labels)
        return functional.cross_entropy(fit_scorer(self, episode.task())(episode.query), episode.query_labels)

    def begin(self, backbone: Backbone, first: Lesson) -> None:
        """Start the state from the data. This is called before a run's first step."""

    def decays(self, weight: Tensor) -> bool:
        """Say whether the optimiser's weight decay applies to this weight."""
        return True

    def own_optimisers(self, steps: int) -> list[Scheduled]:
        """Return optimisers for any weights that the run's own optimiser and schedule don't suit."""
        return []

    def validated_as(self, domain: int | None) -> "Method":
        """Return the method that scores validation episodes of this training domain, or with None of another."""
        return self

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        """Return the settings of `train --preset paper`, laid out as `training` is."""
        return {}

    # Options.

    @property
    def options(self) -> dict[str, Any]:
        """The value of every option but `teachers`."""
        return {name: getattr(self, name) for name in self._option_types() if name != "teachers"}

    def with_options(self, **options: Any) -> Self:
        """Return a copy with these options."""
        changed = copy.copy(self)
        vars(changed).update(self._checked(options))
        return changed

    def with_defaults(self, *layers: Mapping[str, Any]) -> Self:
        """Return a copy in which each option that was not given comes from the last layer that has it."""
        defaults = {name: value for layer in layers for name, value in layer.items() if name in self.options}
        return self.with_options(**defaults | self._given())

    @classmethod
    @cache
    def _option_types(cls) -> dict[str, Any]:
        reserved = get_type_hints(Method).keys() - {"teachers"}
        return {
            name: hint
            for name, hint in get_type_hints(cls).items()
            if name not in reserved and not name.startswith("_") and ClassVar not in (hint, get_origin(hint))
        }

    def _given(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self._option_types() if name in vars(self)}

    def _checked(self, options: Any) -> dict[str, Any]:
        most = {"steps": MOST_METHOD_STEPS}
        return checked(options, self._option_types(), self.name, most, signed=not is_built_in(self))

    # Hooks for the built-in methods, which the rest of this package calls.

    def _require_widths(self, widths: Sequence[int]) -> None:
        """Refuse features that the method can't use, given each teacher's width."""
        if self.needs_teachers and (len(widths) < 2 or self.teachers != "concat"):
            raise UserError(
                f"{self.name} selects among teachers side by side. Give several backbones, and no teachers option."
            )
        if self.needs_images and len(widths) > 1:
            raise UserError(f"{self.name} adapts one backbone, but {len(widths)} were given. Give one.")
        if self.teachers == "sum" and len(set(widths)) > 1:
            raise UserError(f"teachers=sum needs features of one width, but they have {tuple(widths)}. Use concat.")

    def _tasks_at_once(self, width: int, device: torch.device) -> int:
        """Return how many tasks `fit_many` should be given."""
        return 1

    def _curve_points(self) -> int:
        """Return the most rows that its scorers' `logits_by_step` can have."""
        return 1

    def _took_no_step(self, scorer: Scorer) -> bool:
        """Say whether this fit found nothing to learn from, and so is ncc."""
        return False
