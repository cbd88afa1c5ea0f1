"""`train` and `distill`."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from url_models.backbones.backbone import Backbone, fingerprint
from url_models.backbones.checks import probe_image, require_gradient, require_input_size
from url_models.backbones.networks import build_network, with_synchronised_batch_norm
from url_models.data.domain import Domain
from url_models.data.loading import DomainLike, files_of, load_domains
from url_models.data.preprocessing import Preprocessing
from url_models.devices import DeviceLike, choose_device, place, process_group, world_size
from url_models.files import PathLike
from url_models.limits import require_at_least
from url_models.options import ConfigLike, config_files
from url_models.outputs import claim_folder
from url_models.progress import note
from url_models.training import loop
from url_models.training.batches import Batches
from url_models.training.run_folder import RunFolder
from url_models.training.settings import Settings, resolve
from url_models.training.student import Student
from url_models.training.teachers import Teacher, TeachersLike, load_teachers
from url_models.training.url_loss import FeatureLoss
from url_models.training.validation import Validation


def train(data: DomainLike | Iterable[DomainLike], out: PathLike, **options: Any) -> Backbone:
    """Train on one domain, which gives a teacher, or on several (MDL). The options are those of `distill`."""
    return _run(data, None, out, **options)


def distill(data: DomainLike | Iterable[DomainLike], teachers: TeachersLike, out: PathLike, **options: Any) -> Backbone:
    """Distil one teacher per domain into one backbone (URL), and return it with its best weights.

    The options are `preset`, `config`, `device`, `checkpoint_every`, `log_every`, `skip_unreadable`, `bit_depth`, and
    the fields of `Settings` and `DomainSettings`. `backbone` may be the caller's own network, which is trained in
    place, and `feature_loss` the caller's own function. The same call again resumes the run in `out`.
    """
    return _run(data, teachers, out, **options)


def _run(
    data: DomainLike | Iterable[DomainLike],
    sources: TeachersLike | None,
    out: PathLike,
    *,
    backbone: str | nn.Module | None = None,
    feature_loss: FeatureLoss | None = None,
    preset: str | None = None,
    config: ConfigLike = None,
    device: DeviceLike = None,
    checkpoint_every: int = 500,
    log_every: int = 20,
    skip_unreadable: bool = False,
    bit_depth: int | None = None,
    **given: Any,
) -> Backbone:
    require_at_least(1, checkpoint_every=checkpoint_every, log_every=log_every)
    device = choose_device(device)
    domains = load_domains(data, skip_unreadable=skip_unreadable, bit_depth=bit_depth)
    own = backbone if isinstance(backbone, nn.Module) else None
    with process_group(device), torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        teachers = [] if sources is None else load_teachers(sources, domains, device)
        read = [file for each in teachers if each.backbone for file in each.backbone.files]
        out = claim_folder(out, "run", [*files_of(domains), *config_files(config), *read])
        given["backbone"] = backbone if own is None else f"own {type(own).__name__}"
        settings = resolve([each.name for each in domains], bool(teachers), _like(teachers), preset, config, given)
        batches, validation = Batches(domains, settings, device), Validation(domains, settings.val_episodes)
        torch.default_generator.manual_seed(settings.seed)
        learner = _new_backbone(own, settings, domains, device)
        require_input_size(learner, settings.image_size)
        require_gradient(learner, learner.preprocess([probe_image()]).to(device), "Training")
        student = Student(learner, settings, teachers, feature_loss)
        folder = RunFolder(out, _record(settings, domains, teachers, feature_loss) | {"bit_depth": bit_depth})
        place(student, device)
        with folder.held():
            loop.run(student, batches, validation, folder, checkpoint_every, log_every)
    return student.backbone.eval()


def _like(teachers: Sequence[Teacher]) -> dict[str, Any]:
    """A student defaults to its first teacher's architecture and input."""
    origin = teachers[0].backbone.origin if teachers and teachers[0].backbone else {}
    names = {"architecture": "backbone", "image_size": "image_size", "resize": "resize"}
    return {setting: origin[key] for key, setting in names.items() if key in origin}


def _new_backbone(own: nn.Module | None, settings: Settings, domains: list[Domain], device: torch.device) -> Backbone:
    origin: dict[str, Any] = {"image_size": settings.image_size, "resize": settings.resize}
    if isinstance(own, Backbone):  # its weights are the starting point
        origin |= {key: value for key, value in own.origin.items() if key == "architecture"}
        own = own.network
    if own is None:
        origin["architecture"] = settings.backbone
        if settings.backbone.startswith("timm/"):  # the same name is pretrained in `evaluate`
            note(f"{settings.backbone} is built with random weights, and not with its pretrained ones.")
        own = build_network(settings.backbone, settings.image_size)
    if world_size() > 1 and device.type == "cuda":
        own = with_synchronised_batch_norm(own)
    trained_on = {domain.name: domain.training_classes() for domain in domains}
    return Backbone(
        own.to(device), Preprocessing(settings.image_size, settings.resize), trained_on=trained_on, origin=origin
    )


def _record(
    settings: Settings, domains: list[Domain], teachers: Sequence[Teacher], feature_loss: FeatureLoss | None
) -> dict[str, Any]:
    record = asdict(settings)
    record["feature_loss"] = feature_loss and getattr(feature_loss, "__name__", type(feature_loss).__name__)
    for number, domain in enumerate(domains):
        classes = repr([(each.name, each.split, each.size) for each in domain.classes if each.split != "test"])
        record["domains"][domain.name] |= {
            "data": hashlib.sha256(classes.encode()).hexdigest()[:12],
            "teacher": fingerprint(teachers[number].network)[:12] if teachers else None,
        }
    return record
