"""The one kind of object that every few-shot method is."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_origin, get_type_hints

import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.adaptation.foreign import Refitted
from url_models.adaptation.task import Scorer, Task
from url_models.adaptation.teachers import combined
from url_models.adaptation.trainable import Lesson, Trainable
from url_models.backbones.backbone import Backbone
from url_models.data.domain import Pixels
from url_models.errors import UserError, first_line, some_of, warn
from url_models.limits import MOST_METHOD_STEPS
from url_models.options import checked


class Support(NamedTuple):
    """A support set, as features, as images, or both. Labels run from 0 to classes − 1."""

    features: Sequence[Tensor]  # (n, d) for each backbone. Empty if the method needs images
    labels: Tensor
    classes: int
    read: Callable[[], Iterable[Pixels]] = tuple  # gives the images
    views: Sequence[Tensor] = ()  # of all the backbones' earlier layers
    unlabelled: Tensor | None = None  # as `Method.rows_of` gives it


class Predictor(NamedTuple):
    tuned: Backbone | None  # embeds the queries, if the method adapted a copy of the backbone
    scorer: Scorer


class Trial(NamedTuple):
    """What a paper's test settings depend on."""

    domain: str
    seen: bool  # whether the backbone was trained on it
    shots: int | None  # None where they vary


class Method(Trainable):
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
    fixed_by_training: ClassVar[tuple[str, ...]] = ()  # the options that shape its state
    teachers: Literal["concat", "sum", "best"] = "concat"  # how several backbones' features are used

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __init__(self, **options: Any) -> None:
        vars(self).update(self.checked_options(options))

    def __repr__(self) -> str:
        return ":".join([self.name, *(f"{name}={value}" for name, value in self.given.items())])

    # What a method writes.

    def fit(self, task: Task) -> Any:
        """A `Scorer`, a function from (n, d) queries to (n, classes) logits, or anything with a `predict`."""
        raise UserError(f"{self.name} has no `fit`. Write one, or set `needs_images` and write `tune`.")

    def tune(self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int) -> tuple[Backbone, Any]:
        """The backbone for the queries, and a `Scorer` of its features. `images` are the preprocessed support set.

        `backbone` is a frozen copy, except in training, where it must not be changed in place.
        """
        raise UserError(f"{self.name} needs images, but has no `tune`. Write one.")

    def episode_loss(self, backbone: Backbone, episode: Lesson) -> Tensor:
        """The queries' cross-entropy."""
        return functional.cross_entropy(self.query_logits(backbone, episode), episode.query_labels)

    # What a method may add.

    def fit_many(self, tasks: Sequence[Task]) -> Sequence[Scorer]:
        """For a method that is faster on several tasks at once. It gets up to `tasks_at_once`."""
        found = [(task, self.fit(task)) for task in tasks]
        return [each if isinstance(each, Scorer) else Refitted.of(task, each) for task, each in found]

    def tasks_at_once(self, width: int, device: torch.device) -> int:
        return 1

    def require_suitable(self, backbones: Sequence[Backbone]) -> None:
        """Refuse backbones that it can't use, before any work."""
        self.require_widths([each.width() for each in backbones] if len(backbones) > 1 else [0])

    def require_widths(self, widths: Sequence[int]) -> None:
        """The same for bare features, with one width for each teacher."""
        if self.needs_teachers and (len(widths) < 2 or self.teachers != "concat"):
            raise UserError(
                f"{self.name} selects among teachers side by side. Give several backbones, and no teachers option."
            )
        if self.needs_images and len(widths) > 1:
            raise UserError(f"{self.name} adapts one backbone, but {len(widths)} were given. Give one.")
        if self.teachers == "sum" and len(set(widths)) > 1:
            raise UserError(f"teachers=sum needs features of one width, but they have {tuple(widths)}. Use concat.")

    def paper_options(self, trial: Trial) -> dict[str, Any]:
        """Its options under `--preset paper`."""
        return {}

    def blank_tuned(self, backbone: Backbone) -> Backbone:
        """A copy with the layers that `tune` returns, which a stored classifier's weights are loaded into."""
        return backbone.copy()

    def curve_points(self) -> int:
        """How many rows its scorers' `logits_by_step` have at most."""
        return 1

    def took_no_step(self, scorer: Scorer) -> bool:
        """Whether it was to learn, but found nothing to learn from, and so is ncc."""
        return False

    def diagnostics(self, task: Task, most_rows: int | None = None) -> dict[str, Any] | None:
        """The arrays of `Diagnostics`, for a report."""
        return None

    # What the rest of the package calls.

    def adapt(self, backbones: Sequence[Backbone], supports: Sequence[Support]) -> list[Predictor]:
        if self.needs_images:
            return [self._tuned_on(backbones[0], each) for each in supports]
        tasks = [self.task_of(each) for each in supports]
        return [Predictor(None, scorer) for scorer in self.fit_many(tasks)]

    def task_of(self, support: Support) -> Task:
        widths = tuple(each.shape[1] for each in support.features)
        views = tuple(each.shape[1] for each in support.views if self.uses_views)
        rows = self.rows_of(support.features, support.views)
        return Task(rows, support.labels, support.classes, widths, views, support.unlabelled)

    def rows_of(self, features: Sequence[Tensor], views: Sequence[Tensor] = ()) -> Tensor:
        """The one matrix that its `fit` and its scorer get."""
        rows = combined(features, self.teachers)
        return torch.cat([rows, *views], 1) if views and self.uses_views else rows

    @property
    def is_transductive(self) -> bool:
        """Whether `evaluate` gives it each episode's queries as unlabelled rows."""
        return self.uses_unlabelled and bool(self.options.get("transductive"))

    @torch.inference_mode(False)
    def _tuned_on(self, backbone: Backbone, support: Support) -> Predictor:
        images = backbone.preprocess(support.read()).to(backbone.device)
        frozen = backbone.copy().eval().requires_grad_(False)
        tuned, scorer = self.tune(frozen, images, support.labels.clone(), support.classes)
        if not isinstance(scorer, Scorer):
            raise UserError(f"The `tune` of {self.name} must return a backbone and a Scorer, such as um.Centroids.")
        return Predictor(tuned, scorer)

    def query_logits(self, backbone: Backbone, episode: Lesson) -> Tensor:
        if self.needs_images:
            tuned, scorer = self.tune(backbone, episode.support, episode.labels, episode.classes)
            return scorer(tuned(episode.query))  # type: ignore[no-any-return]
        return self.fit_many([episode.task()])[0](episode.query)

    def restored(self, stored: dict[str, Any], device: torch.device) -> Scorer:
        """From a scorer's `state`. What could not be stored is fitted again."""
        scorer = Scorer.from_state(stored, device)
        return self.fit_many([scorer.task()])[0] if isinstance(scorer, Refitted) else scorer

    def diverged(self, where: str = "") -> UserError:
        return UserError(f"The fit of {self.name} diverged{where}: its weights left the range of floats. Lower its lr.")

    def vetted(self, scorer: Scorer) -> Scorer:
        """For a fit that is handed to the user."""
        if not scorer.is_sound():
            raise self.diverged()
        losses = getattr(scorer, "losses", None)
        if losses is not None and len(losses) and losses[-1] - losses[0] > losses[0].abs() + 0.1:
            warn(
                f"The loss of {self.name} rose from {losses[0]:.3g} to {losses[-1]:.3g} as it was fitted. Lower its lr."
            )
        if self.took_no_step(scorer):
            warn(f"{self.name} took no step, and is ncc: it needs 4 examples, and a class with 2 or more.")
        return scorer

    # Options.

    @classmethod
    @cache
    def _option_types(cls) -> dict[str, Any]:
        reserved = get_type_hints(Method).keys() - {"teachers"}
        return {
            name: hint
            for name, hint in get_type_hints(cls).items()
            if name not in reserved and not name.startswith("_") and ClassVar not in (hint, get_origin(hint))
        }

    @property
    def options(self) -> dict[str, Any]:
        """All of them but `teachers`, with their defaults."""
        return {name: getattr(self, name) for name in self._option_types() if name != "teachers"}

    @property
    def given(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self._option_types() if name in vars(self)}

    def checked_options(self, options: Any) -> dict[str, Any]:
        types, signed = self._option_types(), not self.is_built_in
        return checked(options, types, self.name, {"steps": MOST_METHOD_STEPS}, signed=signed)

    def with_options(self, **options: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(self.checked_options(options))
        return changed

    def resolved(self, *fallbacks: Mapping[str, Any]) -> Self:
        """Each option that it was not given comes from the last of the fallbacks that has it."""
        found = {name: value for layer in fallbacks for name, value in layer.items() if name in self.options}
        return self.with_options(**found | self.given)

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("url_models.methods.")

    @property
    def source(self) -> Any:
        """The class or function whose code decides its results."""
        return type(self)

    @property
    def tunes_backbone(self) -> bool:
        """Another name for `needs_images`."""
        return self.needs_images

    # Learned state.

    def stored_state(self) -> dict[str, Any]:
        """What a checkpoint or classifier keeps under its name."""
        weights = {} if self.state is None else self.state.state_dict()
        return {"options": self.options, "domains": self.domains, "weights": weights}

    @torch.inference_mode(False)
    def ready_for(self, backbones: Sequence[Backbone], states: Mapping[str, Any] | None = None) -> Self:
        """A copy that is checked against the backbones, with the options and state that training left in the first."""
        states = backbones[0].states if states is None else states
        stored = states.get(self.name)
        method = self.resolved(stored["options"]) if stored else copy.copy(self)
        method.require_suitable(backbones)
        if self.state is not None or not self.has_state:
            return method
        if stored is None:
            others = f" It has that of {some_of(states)}." if states else ""
            raise UserError(
                f"{self.name} needs its learned state, which this backbone lacks.{others} "
                f"Run `url-models train --method {self.name}`, and give that run as the backbone."
            )
        for option in self.fixed_by_training:
            if (trained := stored["options"].get(option)) != getattr(method, option):
                raise UserError(f"{self.name} was trained with {option}={trained}. Leave it out, or train it again.")
        with torch.random.fork_rng([]):
            method.start_state(backbones, stored["domains"])
        method.load_state(stored)
        method.state.to(backbones[0].device).eval().requires_grad_(False)
        return method

    def load_state(self, stored: Mapping[str, Any]) -> None:
        try:
            (nn.Module() if self.state is None else self.state).load_state_dict(stored["weights"])
        except RuntimeError as error:
            raise UserError(
                f"The stored state of {self.name} does not fit these backbones and options: {first_line(error)}. "
                "Give its run as the only backbone, or train it again."
            ) from error
