"""`train` and `distill`. A setting left out comes from --config, --preset or the defaults, in that order."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import url_models as um
from url_models.choices import ARCHITECTURES, TRAINABLE
from url_models.cli.shared import (
    BACKBONE_HELP,
    BitDepth,
    Config,
    Data,
    Device,
    Preset,
    Queries,
    Shots,
    SkipUnreadable,
    Ways,
)
from url_models.progress import note
from url_models.training.defaults import DomainSettings, Settings


def _setting(text: str, default: object) -> Any:
    return Option(help=text, show_default=str(default))


Out = Annotated[Path, Option(help="The run's folder, for best.pt and last.pt. The same command resumes it.")]
_NETWORK_HELP = f"{', '.join(ARCHITECTURES)} or timm/NAME, or one to start from: a run or a Hugging Face model."
Network = Annotated[str | None, _setting(_NETWORK_HELP, "resnet18, or the first teacher's")]
Networks = Annotated[list[str] | None, _setting(f"{_NETWORK_HELP} Repeat it for urt's teachers.", Settings.backbone)]
Pretrained = Annotated[bool | None, _setting("Start timm/NAME from its published weights.", "no-pretrained")]
Optimiser = Annotated[str | None, _setting("sgd, adam, adamw or tensorflow-adam.", "sgd, or adamw if pretrained")]
ImageSize = Annotated[int | None, _setting("The input's side.", f"{Settings.image_size}, or the first teacher's")]
Steps = Annotated[int | None, _setting("Steps of the optimiser.", Settings.steps)]
BatchSize = Annotated[int | None, _setting("Images per domain, over all processes.", DomainSettings.batch_size)]
Rate = Annotated[float | None, _setting("The learning rate.", Settings.lr)]
Restart = Annotated[int | None, _setting("Steps between the cosine schedule's restarts.", "no restart")]
Classifier = Annotated[str | None, _setting("linear or cosine.", Settings.classifier)]
Seed = Annotated[int | None, _setting("Decides the first weights, batches and augmentation.", Settings.seed)]
Augment = Annotated[bool | None, _setting("Shift and recolour the training images.", "augment")]
Amp = Annotated[bool | None, _setting("Mixed precision, in bfloat16.", "no-amp")]
_TEACHERS_HELP = f"{BACKBONE_HELP} One for each --data, in order. For several on one, write DOMAIN=TEACHER."
CheckpointEvery = Annotated[int, Option(help="Steps between writes of last.pt.")]


def train(
    data: Data,
    out: Out,
    method: Annotated[str | None, _setting(f"{', '.join(TRAINABLE)}, or module:name.", Settings.method)] = None,
    backbone: Networks = None,
    pretrained: Pretrained = None,
    image_size: ImageSize = None,
    steps: Steps = None,
    batch_size: BatchSize = None,
    optimiser: Optimiser = None,
    lr: Rate = None,
    restart: Restart = None,
    classifier: Classifier = None,
    objective: Annotated[str | None, Option(help="Another name for --method.")] = None,
    tasks: Annotated[int | None, _setting("Tasks in each step, for a method that draws them.", "the method's")] = None,
    ways: Ways = None,
    shots: Shots = None,
    queries: Queries = None,
    augment: Augment = None,
    amp: Amp = None,
    seed: Seed = None,
    preset: Preset = None,
    config: Config = None,
    checkpoint_every: CheckpointEvery = 500,
    device: Device = None,
    skip_unreadable: SkipUnreadable = False,
    bit_depth: BitDepth = None,
) -> None:
    """Train a teacher on one domain (SDL), one backbone on several (MDL), or a --method, with its own defaults."""
    um.train(
        data=data,
        out=out,
        method=method,
        backbone=backbone,
        pretrained=pretrained,
        image_size=image_size,
        steps=steps,
        batch_size=batch_size,
        optimiser=optimiser,
        lr=lr,
        restart=restart,
        classifier=classifier,
        objective=objective,
        tasks=tasks,
        ways=ways,
        shots=shots,
        queries=queries,
        augment=augment,
        amp=amp,
        seed=seed,
        preset=preset,
        config=config,
        checkpoint_every=checkpoint_every,
        device=device,
        skip_unreadable=skip_unreadable,
        bit_depth=bit_depth,
    )
    note(f"The best checkpoint is {out / 'best.pt'}")


def distill(
    data: Data,
    teachers: Annotated[list[str], Option(help=_TEACHERS_HELP)],
    out: Out,
    loss: Annotated[str | None, _setting("cka+kl, cka, kl, l2, cosine, l2+kl or cosine+kl.", Settings.loss)] = None,
    backbone: Network = None,
    pretrained: Pretrained = None,
    image_size: ImageSize = None,
    steps: Steps = None,
    batch_size: BatchSize = None,
    optimiser: Optimiser = None,
    lr: Rate = None,
    restart: Restart = None,
    classifier: Classifier = None,
    augment: Augment = None,
    amp: Amp = None,
    seed: Seed = None,
    preset: Preset = None,
    config: Config = None,
    checkpoint_every: CheckpointEvery = 500,
    device: Device = None,
    skip_unreadable: SkipUnreadable = False,
    bit_depth: BitDepth = None,
) -> None:
    """Distil teachers into one backbone (URL)."""
    um.distill(
        data=data,
        teachers=teachers,
        out=out,
        loss=loss,
        backbone=backbone,
        pretrained=pretrained,
        image_size=image_size,
        steps=steps,
        batch_size=batch_size,
        optimiser=optimiser,
        lr=lr,
        restart=restart,
        classifier=classifier,
        augment=augment,
        amp=amp,
        seed=seed,
        preset=preset,
        config=config,
        checkpoint_every=checkpoint_every,
        device=device,
        skip_unreadable=skip_unreadable,
        bit_depth=bit_depth,
    )
    note(f"The best checkpoint is {out / 'best.pt'}")
