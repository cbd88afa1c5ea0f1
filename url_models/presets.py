"""Meta-Dataset's domains by name, and URL's training settings for them. Each method has its own paper's settings."""

from collections.abc import Sequence
from typing import Any

from url_models.errors import require_choice

PRESETS = ("paper",)
# A teacher's batch, rate, steps and restart period; then a student's batch, λᶠ = λᵖ, and k.
TRAINING_DOMAINS = {
    "ilsvrc_2012": ((64, 0.03, 480_000, 48_000), (448, 4, 5)),
    "omniglot": ((16, 0.03, 50_000, 3_000), (64, 1, 2)),
    "aircraft": ((8, 0.03, 50_000, 3_000), (64, 1, 1)),
    "cu_birds": ((16, 0.03, 50_000, 3_000), (64, 1, 1)),
    "dtd": ((32, 0.03, 50_000, 1_500), (64, 1, 1)),
    "quickdraw": ((64, 0.01, 480_000, 48_000), (64, 1, 2)),
    "fungi": ((32, 0.03, 480_000, 15_000), (64, 1, 2)),
    "vgg_flower": ((8, 0.03, 50_000, 1_500), (64, 1, 1)),
}
_TEST_DOMAINS = (*TRAINING_DOMAINS, "traffic_sign", "mscoco", "mnist", "cifar10", "cifar100")
IMAGENET = "ilsvrc_2012"


def require_known(preset: str, domain: str, known: Any = _TEST_DOMAINS) -> None:
    require_choice("preset", preset, PRESETS)
    require_choice(f"domain for the {preset} preset (name it with --data name=path):", domain, known)


def url_training(domains: Sequence[str], distilling: bool = False) -> dict[str, Any]:
    for name in domains:
        require_known("paper", name, TRAINING_DOMAINS)
    (batch, lr, steps, restart), _ = TRAINING_DOMAINS[domains[0]]
    by_domain: dict[str, Any] = {domains[0]: {"batch_size": batch}}
    if distilling or len(domains) > 1:
        lr, steps, restart = 0.03, 240_000, 48_000
        for name in domains:
            batch, weight, periods = TRAINING_DOMAINS[name][1]
            by_domain[name] = {"batch_size": batch, "feature_weight": weight, "kl_weight": weight, "anneal": periods}
    network = {"backbone": "resnet18", "image_size": 84, "resize": "paper", "classifier": "linear"}
    schedule = {"lr": lr, "steps": steps, "restart": restart, "validate_every": restart, "val_episodes": 300}
    return {**network, **schedule, "weight_decay": 7e-4, "adaptor_lr": 0.1, "domains": by_domain}


def half_from_imagenet(domains: Sequence[str], evenly_among_others: bool) -> dict[str, Any]:
    """Domain tables that give ImageNet half the tasks. The rest are drawn evenly from the others, or from all."""
    share = max(1, len(domains) - 1) if evenly_among_others else len(domains) + 1
    return {name: {"share": share} for name in domains if name == IMAGENET}
