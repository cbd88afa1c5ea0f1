"""What the training loop gives a method, and asks of it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from url_models.adaptation.task import Task
from url_models.backbones.backbone import Backbone
from url_models.data.episodes import Episode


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


class Share(NamedTuple):
    """This process's rows of one domain's batch or episode, where a batch is shared among the processes."""

    features: Tensor
    labels: Tensor  # of those rows, or of the whole episode
    rank_sizes: list[int]  # every process's number of rows
    classifier: nn.Module | None
    episode: Episode | None


class Scheduled(NamedTuple):
    optimiser: torch.optim.Optimizer
    rate: Callable[[int], float]  # at each step, from 0


class Trainable:
    """The half of `Method` that `train` uses."""

    # Its defaults for the settings of `train`: optimiser, schedule, episodes, tasks in a step, validation and so on.
    # They are laid out as in a config file, with any of its own under `options`. None: it has nothing to train.
    training: ClassVar[Mapping[str, Any] | None] = None
    trains_backbone: bool = False  # otherwise the backbone is frozen, and must be given trained
    draws: Literal["episodes", "batches"] = "episodes"
    sums_tasks: bool = False  # a step's loss is the sum over its tasks, and not their mean
    # Every domain goes through the backbone in one pass, whose rows the processes share, and `share_loss` is called.
    # Otherwise each process takes whole tasks.
    shares_rows: bool = False
    state: Any = None  # the module from `new_state`
    domains: Mapping[str, int] = {}  # each training domain's number of classes

    def new_state(self, backbones: Sequence[Backbone]) -> nn.Module | None:
        """What it learns beside the backbone, with its first weights. It is stored under the method's name."""
        return None

    def episode_loss(self, backbone: Backbone, episode: Lesson) -> Tensor:
        raise NotImplementedError

    def share_loss(self, share: Share) -> Tensor:
        """Its mean over the processes is the domain's loss."""
        raise NotImplementedError

    def begin(self, backbone: Backbone, first: Lesson) -> None:
        """Called before a run's first step, for a state that starts from the data."""

    def decays(self, weight: Tensor) -> bool:
        """Whether the optimiser's weight decay reaches it."""
        return True

    def own_optimisers(self, steps: int) -> list[Scheduled]:
        """For weights that the run's optimiser and schedule don't suit. That one takes the rest."""
        return []

    def validated_as(self, domain: int | None) -> Any:
        """The method that scores validation episodes of this training domain, or of another."""
        return self

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        """Its settings under `--preset paper`, laid out as in a config file, and any of its own as `options`."""
        return {}

    @property
    def has_state(self) -> bool:
        return type(self).new_state is not Trainable.new_state

    def frozen(self) -> Self:
        """A copy whose state stays as it is now."""
        method = copy.copy(self)
        method.state = None if self.state is None else copy.deepcopy(self.state).eval().requires_grad_(False)
        return method

    def start_state(self, backbones: Sequence[Backbone], domains: Mapping[str, int]) -> None:
        self.domains = dict(domains)
        self.state = self.new_state(backbones)
