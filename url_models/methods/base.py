"""A few-shot `Method`, which turns a `Task` into a `Scorer`."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_origin, get_type_hints

import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.errors import UserError
from url_models.limits import MOST_METHOD_STEPS
from url_models.methods.refitted import as_scorer
from url_models.methods.registry import is_built_in
from url_models.methods.task import Lesson, Scorer, Task
from url_models.options import checked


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
        if self.needs_images:
            tuned, scorer = self.tune(backbone, episode.support, episode.labels, episode.classes)
            return functional.cross_entropy(scorer(tuned(episode.query)), episode.query_labels)
        (fit,) = self.fit_many([task := episode.task()])
        return functional.cross_entropy(as_scorer(task, fit)(episode.query), episode.query_labels)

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
