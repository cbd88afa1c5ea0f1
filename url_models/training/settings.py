"""Every setting of a run: its type, default, least value and help. The functions, the command and a config read these.

Nothing here imports torch, so that the command's help comes at once.
"""

from dataclasses import field
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import Field
from pydantic.dataclasses import dataclass

from url_models.limits import MAX_QUERIES, MAX_SUPPORT, MAX_WAYS


def _help(text: str, least: int | None = None) -> Any:
    return Field(description=text, ge=least)


@dataclass(frozen=True)
class DomainSettings:
    batch_size: Annotated[int, _help("Images of each domain in a step, over all processes.", 2)] = 64
    feature_weight: Annotated[float, _help("The weight of the feature loss.")] = 1.0
    kl_weight: Annotated[float, _help("The weight of the KL divergence between the predictions.")] = 1.0
    anneal: Annotated[float, _help("Restart periods over which the teacher's weight falls to 0.")] = 1.0
    share: Annotated[float, _help("A domain's share of the tasks. With 0, it is only validated on.")] = 1.0
    validate: Annotated[bool, _help("Validate on the domain.")] = True


@dataclass(frozen=True)
class Settings:
    """A new setting's default is what runs did before it existed, so that they still resume."""

    backbone: str = "resnet18"
    pretrained: Annotated[bool, _help("Start timm/NAME from its published weights.")] = False
    image_size: Annotated[int, _help("The input's side, unless a teacher or the start has another.", 8)] = 84
    resize: Annotated[Literal["antialias", "paper"], _help("How images shrink.")] = "antialias"
    classifier: Annotated[Literal["linear", "cosine"], _help("Each domain's last layer.")] = "linear"
    method: str = "classification"
    steps: Annotated[int, _help("Steps of the optimiser.", 1)] = 2000
    tasks: Annotated[int, _help("Tasks in a step, for a method that draws them. 0 takes one from every domain.")] = 0
    optimiser: Annotated[
        Literal["sgd", "adam", "adamw", "tensorflow-adam"], _help("A pretrained start defaults to adamw.")
    ] = "sgd"
    schedule: Annotated[Literal["cosine", "constant"], _help("Of the learning rate.")] = "cosine"
    restart: Annotated[int, _help("The cosine schedule's first period. 0 stands for all the steps.")] = 0
    restart_growth: Annotated[int, _help("Each period over the one before.", 1)] = 1
    decay: Annotated[float, _help("Multiplies the rate after every --decay-every steps.")] = 1.0
    decay_every: Annotated[int, _help("Steps between decays.", 1)] = 1
    lr: Annotated[float, _help("The learning rate. The Adams default to 0.001.")] = 0.1
    momentum: Annotated[float, _help("SGD's momentum.")] = 0.9
    weight_decay: Annotated[float, _help("The optimiser's weight decay.")] = 7e-4
    augment: Annotated[bool, _help("Shift and recolour the training images.")] = True
    amp: Annotated[bool, _help("Mixed precision, in bfloat16.")] = False
    freeze_batch_norm: Annotated[bool, _help("Keep the running moments, as a pretrained start does.")] = False
    validate_every: Annotated[int, _help("0 stands for each restart, or else a quarter of the steps.")] = 0
    val_episodes: Annotated[int, _help("Validation episodes of each domain.", 1)] = 100
    keep: Annotated[Literal["best", "majority", "last"], _help("Which weights best.pt holds.")] = "best"
    seed: Annotated[int, _help("Decides the first weights, the batches and the augmentation.")] = 0
    ways: Annotated[int | None, _help("Fix the classes in a training episode.")] = None
    shots: Annotated[int | None, _help("Fix its support images of each class.")] = None
    queries: Annotated[int | None, _help("Fix its query images of each class.")] = None
    max_ways: Annotated[int, _help("Cap its classes.", 2)] = MAX_WAYS
    max_support: Annotated[int, _help("Cap its support set.", 1)] = MAX_SUPPORT
    max_queries: Annotated[int, _help("Cap its queries of each class.", 1)] = MAX_QUERIES
    loss: Annotated[
        Literal["cka+kl", "cka", "kl", "l2", "cosine", "l2+kl", "cosine+kl"], _help("What matches the teachers.")
    ] = "cka+kl"
    adaptor_lr: Annotated[float, _help("Adam's rate for the maps to the teachers' features.")] = 0.01
    adaptor_weight_decay: Annotated[float, _help("Its weight decay.")] = 5e-4
    domains: dict[str, DomainSettings] = field(default_factory=dict)

    @property
    def trained_domains(self) -> list[str]:
        return [name for name, domain in self.domains.items() if domain.share]


_DISTILLATION_ONLY = ("loss", "adaptor_lr", "adaptor_weight_decay", "feature_weight", "kl_weight", "anneal")
_TRAINING_ONLY = ("tasks", "share")


def setting_types(model: type, distilling: bool, with_help: bool = False) -> dict[str, Any]:
    """Return the annotations of those fields of `model` that `distill` takes, or that `train` does."""
    left_out = (*(_TRAINING_ONLY if distilling else _DISTILLATION_ONLY), "domains")
    return {
        name: hint for name, hint in get_type_hints(model, include_extras=with_help).items() if name not in left_out
    }
