"""The keywords of `train` and `distill`, for editors and type checkers. docs/training.md explains each."""

from collections.abc import Sequence
from typing import TypedDict

from url_models.adaptation.methods import MethodLike
from url_models.backbones.loading import BackboneLike
from url_models.devices import DeviceLike
from url_models.options import ConfigLike
from url_models.training.url_loss import FeatureLoss


class RunOptions(TypedDict, total=False):
    """A setting of None counts as not given."""

    backbone: BackboneLike | Sequence[BackboneLike] | None
    preset: str | None
    config: ConfigLike
    device: DeviceLike
    checkpoint_every: int
    log_every: int
    skip_unreadable: bool
    bit_depth: int | None
    method: MethodLike
    objective: MethodLike
    pretrained: bool | None
    augment: bool | None
    amp: bool | None
    freeze_batch_norm: bool | None
    validate: bool | None
    resize: str | None
    classifier: str | None
    optimiser: str | None
    schedule: str | None
    keep: str | None
    image_size: int | None
    steps: int | None
    batch_size: int | None
    restart: int | None
    restart_growth: int | None
    decay_every: int | None
    validate_every: int | None
    val_episodes: int | None
    seed: int | None
    ways: int | None
    shots: int | None
    queries: int | None
    max_ways: int | None
    max_support: int | None
    max_queries: int | None
    lr: float | None
    momentum: float | None
    weight_decay: float | None
    decay: float | None


class TrainOptions(RunOptions, total=False):
    tasks: int | None
    share: float | None


class DistillOptions(RunOptions, total=False):
    feature_loss: FeatureLoss | None
    loss: str | None
    adaptor_lr: float | None
    adaptor_weight_decay: float | None
    feature_weight: float | None
    kl_weight: float | None
    anneal: float | None
