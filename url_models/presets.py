"""The settings of the papers' released code. Nothing else in the package depends on a data set's name."""

from typing import Any

from url_models.errors import require_choice

PRESETS = ("paper",)
# A teacher's batch, rate, steps and restart period; then a student's batch, λᶠ = λᵖ, and k.
_TRAINING_DOMAINS = {
    "ilsvrc_2012": ((64, 0.03, 480_000, 48_000), (448, 4, 5)),
    "omniglot": ((16, 0.03, 50_000, 3_000), (64, 1, 2)),
    "aircraft": ((8, 0.03, 50_000, 3_000), (64, 1, 1)),
    "cu_birds": ((16, 0.03, 50_000, 3_000), (64, 1, 1)),
    "dtd": ((32, 0.03, 50_000, 1_500), (64, 1, 1)),
    "quickdraw": ((64, 0.01, 480_000, 48_000), (64, 1, 2)),
    "fungi": ((32, 0.03, 480_000, 15_000), (64, 1, 2)),
    "vgg_flower": ((8, 0.03, 50_000, 1_500), (64, 1, 1)),
}
_TEST_DOMAINS = (*_TRAINING_DOMAINS, "traffic_sign", "mscoco", "mnist", "cifar10", "cifar100")
_LOW_GAMMA = ("omniglot", "aircraft", "cu_birds", "quickdraw", "mnist")


def _require_known(preset: str, domain: str, known: Any) -> None:
    require_choice("preset", preset, PRESETS)
    require_choice(f"domain for the {preset} preset (name it with --data name=path):", domain, known)


def training_preset(preset: str, domains: list[str], distilling: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The run's settings, and each domain's."""
    for name in domains:
        _require_known(preset, name, _TRAINING_DOMAINS)
    (batch, lr, steps, restart), _ = _TRAINING_DOMAINS[domains[0]]
    by_domain: dict[str, Any] = {domains[0]: {"batch_size": batch}}
    if distilling or len(domains) > 1:
        lr, steps, restart = 0.03, 240_000, 48_000
        for name in domains:
            batch, weight, periods = _TRAINING_DOMAINS[name][1]
            by_domain[name] = {"batch_size": batch, "feature_weight": weight, "kl_weight": weight, "anneal": periods}
    network = {"backbone": "resnet18", "image_size": 84, "resize": "paper", "classifier": "linear"}
    schedule = {"lr": lr, "steps": steps, "restart": restart, "validate_every": restart, "val_episodes": 300}
    return {**network, **schedule, "weight_decay": 7e-4, "adaptor_lr": 0.1}, by_domain


def adaptation_preset(preset: str, domain: str, seen: bool, shots: int | None) -> dict[str, dict[str, Any]]:
    """Each method's options on one domain. `shots` is None where they vary."""
    _require_known(preset, domain, _TEST_DOMAINS)
    return {
        "pa": {"lr": 0.1 if seen else 1.0},
        "tsa": {"lr": 0.1 if seen else 1.0, "adapter_lr": 0.05 if seen else 0.5},
        "mokd": {
            "lr": 1.0 if domain in ("traffic_sign", "mnist") else 0.25,
            "weight_decay": 0.25 if domain in _TRAINING_DOMAINS else 0.0,
            "gamma": 0.0 if shots == 1 else 1.0 if shots == 5 or domain in _LOW_GAMMA else 3.0,
        },
    }
