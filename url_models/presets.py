"""Meta-Dataset's domains by name, and URL's training settings for them. Each method has its own paper's settings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from url_models.errors import require_choice

PRESETS = ("paper",)


class AsTeacher(NamedTuple):
    """How URL trains a domain's own network."""

    batch_size: int
    lr: float
    steps: int
    restart: int


class InStudent(NamedTuple):
    """The domain's part in a network that learns several."""

    batch_size: int
    weight: float  # λᶠ and λᵖ
    anneal: int  # k


TRAINING_DOMAINS = {
    "ilsvrc_2012": AsTeacher(batch_size=64, lr=0.03, steps=480_000, restart=48_000),
    "omniglot": AsTeacher(batch_size=16, lr=0.03, steps=50_000, restart=3_000),
    "aircraft": AsTeacher(batch_size=8, lr=0.03, steps=50_000, restart=3_000),
    "cu_birds": AsTeacher(batch_size=16, lr=0.03, steps=50_000, restart=3_000),
    "dtd": AsTeacher(batch_size=32, lr=0.03, steps=50_000, restart=1_500),
    "quickdraw": AsTeacher(batch_size=64, lr=0.01, steps=480_000, restart=48_000),
    "fungi": AsTeacher(batch_size=32, lr=0.03, steps=480_000, restart=15_000),
    "vgg_flower": AsTeacher(batch_size=8, lr=0.03, steps=50_000, restart=1_500),
}
_IN_STUDENT = {
    "ilsvrc_2012": InStudent(batch_size=448, weight=4, anneal=5),
    "omniglot": InStudent(batch_size=64, weight=1, anneal=2),
    "aircraft": InStudent(batch_size=64, weight=1, anneal=1),
    "cu_birds": InStudent(batch_size=64, weight=1, anneal=1),
    "dtd": InStudent(batch_size=64, weight=1, anneal=1),
    "quickdraw": InStudent(batch_size=64, weight=1, anneal=2),
    "fungi": InStudent(batch_size=64, weight=1, anneal=2),
    "vgg_flower": InStudent(batch_size=64, weight=1, anneal=1),
}
_SEVERAL = AsTeacher(batch_size=0, lr=0.03, steps=240_000, restart=48_000)  # the batches are `_IN_STUDENT`'s
TEST_DOMAINS = (*TRAINING_DOMAINS, "traffic_sign", "mscoco", "mnist", "cifar10", "cifar100")
IMAGENET = "ilsvrc_2012"


def require_known(preset: str, domain: str, known: Any = TEST_DOMAINS) -> None:
    require_choice("preset", preset, PRESETS)
    require_choice(f"domain for the {preset} preset (name it with --data name=path):", domain, known)


def url_training(domains: Sequence[str], distilling: bool = False) -> dict[str, Any]:
    for name in domains:
        require_known("paper", name, TRAINING_DOMAINS)
    run = TRAINING_DOMAINS[domains[0]]
    by_domain: dict[str, Any] = {domains[0]: {"batch_size": run.batch_size}}
    if distilling or len(domains) > 1:
        run = _SEVERAL
        for name in domains:
            part = _IN_STUDENT[name]
            weights = {"feature_weight": part.weight, "kl_weight": part.weight, "anneal": part.anneal}
            by_domain[name] = {"batch_size": part.batch_size, **weights}
    network = {"backbone": "resnet18", "image_size": 84, "resize": "paper", "classifier": "linear"}
    schedule = {
        "lr": run.lr,
        "steps": run.steps,
        "restart": run.restart,
        "validate_every": run.restart,
        "val_episodes": 300,
    }
    return {**network, **schedule, "weight_decay": 7e-4, "adaptor_lr": 0.1, "domains": by_domain}


def half_from_imagenet(domains: Sequence[str], evenly_among_others: bool) -> dict[str, Any]:
    """Domain tables that give ImageNet half the tasks. The rest are drawn evenly from the others, or from all."""
    share = max(1, len(domains) - 1) if evenly_among_others else len(domains) + 1
    return {name: {"share": share} for name in domains if name == IMAGENET}
