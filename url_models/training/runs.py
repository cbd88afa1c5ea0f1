"""`train` and `distill`."""

import copy
import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, cast

import torch
from torch import nn

from url_models.backbones.backbone import Backbone, fingerprint
from url_models.backbones.checkpoints import preprocessing_of
from url_models.backbones.checks import probe_image, require_gradient, require_input_size
from url_models.backbones.loading import TRAINED_IN_PLACE, BackboneLike, listed
from url_models.backbones.networks import build_network, with_synchronised_batch_norm
from url_models.backbones.sizes import at_size
from url_models.data.domain import Domain
from url_models.data.images import ImageReader
from url_models.data.loading import DomainLike, files_of, load_domains
from url_models.devices import DeviceLike, choose_device, place, process_group, world_size
from url_models.errors import UserError
from url_models.evaluation.sizes import require_detail
from url_models.limits import require_at_least
from url_models.methods.base import Method
from url_models.methods.learned_state import start_state
from url_models.methods.meta.objectives import Classification, Objective
from url_models.methods.training import trains_on_features
from url_models.options import ConfigLike, config_files
from url_models.progress import note
from url_models.storage.reader import PathLike
from url_models.storage.writer import claim_folder
from url_models.training import loop
from url_models.training.batches import Batches, Lessons, Steps
from url_models.training.choices import Choices
from url_models.training.data_check import DataCheck
from url_models.training.learner import Learner
from url_models.training.run_folder import RunFolder
from url_models.training.settings import Settings
from url_models.training.start import (
    is_pretrained,
    network_to_train,
    origin_for_training,
    settings_of,
    starting_networks,
)
from url_models.training.student import Student
from url_models.training.teachers import Teacher, TeachersLike, load_teachers
from url_models.training.url_loss import FeatureLoss
from url_models.training.validation import Validation


def train(data: DomainLike | Iterable[DomainLike], out: PathLike, **options: Any) -> Backbone:
    """Train a backbone on one domain, which gives a teacher, or on several (MDL). Or train a few-shot method.

    Each setting in docs/training.md is a keyword too, such as `steps`, `batch_size`, `lr`, `amp` and `seed`.

    Args:
        data: Image folders, stores or `Domain`s.
        out: The run's folder, for best.pt, last.pt and TensorBoard's events. The same call again resumes it.

    Keyword Args:
        backbone: A new network, such as `"resnet18"`, the default, `"conv4"` or `"timm/NAME"`. Or one to start from: a
            run, a Hugging Face model, or your own module, which is trained in place. A method that leaves the backbone
            frozen needs a trained one, or a list of them.
        method: `"classification"` by default, `"protonet"`, or another method with something to learn, by name or as a
            `Method`.
        preset: `"paper"` gives the papers' settings, by Meta-Dataset's domain names.
        config: A TOML file or a dict of settings, for all domains or for each.
        device: By default the best one present.
        checkpoint_every: Steps between writes of last.pt.
        log_every: Steps between entries in the log.
        compile: Compile each step, with CUDA graphs on a GPU. A run may be resumed with or without it.
        enlarge: Allow a store that shrank its images below `image_size`.
        skip_unreadable: Count and leave out the images that don't decode.
        bit_depth: How many bits of 16-bit files are in use.

    Returns:
        The backbone with its best weights, in eval mode, and with any state that the method learned.

    Examples:
        >>> import url_models as um
        >>> teacher = um.train("data/alpha", "runs/first", backbone="conv4", image_size=12, steps=2, val_episodes=1)
        >>> teacher.width()
        128
    """
    return _run(data, None, out, **options)


def distill(data: DomainLike | Iterable[DomainLike], teachers: TeachersLike, out: PathLike, **options: Any) -> Backbone:
    """Distil teachers into one backbone (URL: Li, Liu and Bilen 2021).

    Each setting in docs/training.md is a keyword too, such as `steps`, `batch_size`, `lr`, `amp` and `seed`.

    Args:
        data: Image folders, stores or `Domain`s. A folder of images with no class folders is learned by the feature
            loss alone.
        teachers: One for each domain, any number for a single domain, or a dict from each domain's name to one or
            several. They are anything that `load_backbone` takes, or modules.
        out: The run's folder, for best.pt, last.pt and TensorBoard's events. The same call again resumes it.

    Keyword Args:
        backbone: The student, as in `train`. By default, a new network like the first teacher.
        loss: `"cka+kl"` by default, or `"cka"`, `"kl"`, `"l2"`, `"cosine"`, `"l2+kl"` or `"cosine+kl"`.
        feature_loss: Your own function of the student's and the teacher's normalised rows, in place of CKA.
        preset: `"paper"` gives the papers' settings, by Meta-Dataset's domain names.
        config: A TOML file or a dict of settings, for all domains or for each.
        device: By default the best one present.
        checkpoint_every: Steps between writes of last.pt.
        log_every: Steps between entries in the log.
        compile: Compile each step, with CUDA graphs on a GPU. A run may be resumed with or without it.
        enlarge: Allow a store that shrank its images below `image_size`.
        skip_unreadable: Count and leave out the images that don't decode.
        bit_depth: How many bits of 16-bit files are in use.

    Returns:
        The student with its best weights, in eval mode.

    Examples:
        >>> import url_models as um
        >>> student = um.distill("data/alpha", "runs/alpha", "runs/student", steps=2, val_episodes=1)
        >>> list(student.trained_on)
        ['alpha']
    """
    return _run(data, teachers, out, **options)


def _run(
    data: DomainLike | Iterable[DomainLike],
    sources: TeachersLike | None,
    out: PathLike,
    *,
    backbone: BackboneLike | Sequence[BackboneLike] | None = None,
    feature_loss: FeatureLoss | None = None,
    preset: str | None = None,
    config: ConfigLike = None,
    device: DeviceLike = None,
    checkpoint_every: int = 500,
    log_every: int = 20,
    compile: bool = False,
    enlarge: bool = False,
    skip_unreadable: bool = False,
    bit_depth: int | None = None,
    **given: Any,
) -> Backbone:
    require_at_least(1, checkpoint_every=checkpoint_every, log_every=log_every)
    device = choose_device(device)
    distilling = sources is not None
    domains = load_domains(data, ImageReader(bit_depth, skip_unreadable), unlabelled=distilling)
    names, starts = [domain.name for domain in domains], [] if backbone is None else listed(backbone)
    given["backbone"] = ", ".join(map(_name_of, starts)) or None
    with process_group(device), torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        teachers = [] if sources is None else load_teachers(sources, domains, device)
        choices = Choices(names, distilling, preset, config, given)
        method, defaults = choices.method, _like(teachers)
        if compile and not isinstance(method, Classification):
            raise UserError(f"{method.name} can't be compiled, as its steps differ in shape. Leave out --compile.")
        networks = starting_networks(starts, method, chosen := choices.merged(defaults))
        is_own = bool(starts) and isinstance(starts[0], nn.Module)
        # A student that the caller built takes the run's size and optimiser, unless it is a published model.
        if networks and (is_pretrained(networks[0]) or not (is_own and isinstance(method, Objective))):
            defaults |= settings_of(networks[0])
        settings = choices.resolve(defaults)
        read = [
            file for network in (*networks, *(teacher.backbone for teacher in teachers)) for file in _files(network)
        ]
        out = claim_folder(out, "run", [*files_of(domains), *config_files(config), *read])
        record = _record(settings, method, domains, teachers, feature_loss) | {"bit_depth": bit_depth}
        if networks and not (is_own and method.trains_backbone):  # the caller's own is trained in place, so it changes
            record["start"] = "+".join(fingerprint(network)[:12] for network in networks)
        trained = [domain for domain in domains if domain.name in settings.trained_domains]
        torch.default_generator.manual_seed(settings.seed)
        backbones = _backbones(networks, method, settings, trained, device, chosen.get("image_size"))
        folder = RunFolder(out, record)
        if not enlarge and not folder.last.exists():  # a run that has begun carries on as it began
            require_detail(domains, backbones)
        validation = Validation(
            [domain for domain in domains if settings.domains[domain.name].validate], settings.val_episodes
        )
        start_state(method, backbones, {domain.name: len(domain.training_classes()) for domain in trained})
        if isinstance(method, Objective):
            steps: Steps = Batches(trained, method, settings, backbones)
            learner: Learner = Student(backbones[0], method, settings, teachers, feature_loss, compile)
        else:
            steps, learner = Lessons(trained, method, settings, backbones), Learner(backbones, method, settings)
        place(learner, device)
        with folder.held():
            loop.run(learner, DataCheck(domains, steps), validation, folder, checkpoint_every, log_every)
    if method.trains_backbone:
        TRAINED_IN_PLACE[learner.backbone.network] = learner.backbone.trained_on
    return learner.backbone.eval()


def _name_of(source: BackboneLike) -> str:
    return f"own {type(source).__name__}" if isinstance(source, nn.Module) else os.fspath(source)


def _files(network: nn.Module | None) -> list[str]:
    return network.files if isinstance(network, Backbone) else []


def _like(teachers: Sequence[Teacher]) -> dict[str, Any]:
    """A student defaults to its first teacher's architecture and input."""
    origin = teachers[0].backbone.origin if teachers and teachers[0].backbone else {}
    names = {"architecture": "backbone", "image_size": "image_size", "resize": "resize"}
    return {setting: origin[key] for key, setting in names.items() if key in origin}


def _backbones(
    networks: list[nn.Module],
    method: Method,
    settings: Settings,
    domains: list[Domain],
    device: torch.device,
    given_size: int | None,
) -> list[Backbone]:
    """Return the run's backbones, checked for the method.

    Frozen ones are copies, and keep the states that other methods left in them. Those that only give features
    keep their own size too, unless one is given.
    """
    if len(networks) > 1 and method.trains_backbone:
        raise UserError(f"{method.name} trains one backbone, but {len(networks)} were given. Give one.")
    networks = (
        networks
        if method.trains_backbone
        else [copy.deepcopy(network).eval().requires_grad_(False) for network in networks]
    )
    if trains_on_features(method) and isinstance(networks[0], Backbone) and networks[0].origin:
        backbones: list[Any] = [at_size(cast(Backbone, network), given_size).to(device) for network in networks]
        backbones[0].trained_on |= {domain.name: domain.training_classes() for domain in domains}
    else:
        first = _new_backbone(
            networks[0] if networks else None, settings, domains, device, isinstance(method, Objective)
        )
        backbones = [first, *(network.to(device) for network in networks[1:])]
        require_input_size(first, settings.image_size)
    first, *others = backbones
    first.companions, first.classifiers = others, {}
    first.states = {} if method.trains_backbone or others else dict(getattr(networks[0], "states", {}))
    method.require_suitable(backbones)
    if method.trains_backbone:
        require_gradient(first, first.preprocess([probe_image()]).to(device), "Training")
    return backbones


def _new_backbone(
    start: nn.Module | None, settings: Settings, domains: list[Domain], device: torch.device, shares_rows: bool
) -> Backbone:
    origin, earlier = origin_for_training(start, settings), start.trained_on if isinstance(start, Backbone) else {}
    if start is not None:
        start = network_to_train(start, settings.image_size)
    else:
        if settings.backbone.startswith("timm/"):  # the same name is pretrained in `evaluate`
            note(f"{settings.backbone} is built with random weights. Give --pretrained for its published ones.")
        start = build_network(settings.backbone, settings.image_size)
    if shares_rows and world_size() > 1 and device.type == "cuda":
        start = with_synchronised_batch_norm(start)
    trained_on = earlier | {domain.name: domain.training_classes() for domain in domains}
    return Backbone(start.to(device), preprocessing_of(origin), trained_on=trained_on, origin=origin)


def _record(
    settings: Settings,
    method: Method,
    domains: list[Domain],
    teachers: Sequence[Teacher],
    feature_loss: FeatureLoss | None,
) -> dict[str, Any]:
    record = asdict(settings) | {"options": method.options}
    record["feature_loss"] = feature_loss and getattr(feature_loss, "__name__", type(feature_loss).__name__)
    for number, domain in enumerate(domains):
        classes = repr(
            [
                (image_class.name, image_class.split, image_class.size)
                for image_class in domain.classes
                if image_class.split != "test"
            ]
        )
        record["domains"][domain.name] |= {
            "data": hashlib.sha256(classes.encode()).hexdigest()[:12],
            "teacher": "+".join(fingerprint(teacher.network)[:12] for teacher in teachers if teacher.domain == number)
            or None,
        }
    return record
