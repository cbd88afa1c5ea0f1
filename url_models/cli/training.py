"""`train` and `distill`. A setting left out comes from --config, --preset or the defaults, in that order."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Option

import url_models as um
from url_models.backbones import ARCHITECTURES
from url_models.cli.shared import BACKBONE_HELP, BitDepth, Config, Data, Device, Enlarge, Preset, SkipUnreadable
from url_models.methods.registry import TRAINABLE
from url_models.progress import note
from url_models.training.settings import DomainSettings, Settings, setting_types

Out = Annotated[Path, Option(help="The run's folder, for best.pt and last.pt. The same command resumes it.")]
CheckpointEvery = Annotated[int, Option(help="Steps between writes of last.pt.")]
Compile = Annotated[bool, Option("--compile", help="Compile each step, with CUDA graphs on a GPU.")]
_NETWORK_HELP = f"{', '.join(ARCHITECTURES)} or timm/NAME, or one to start from: a run or a Hugging Face model."
_TEACHERS_HELP = f"{BACKBONE_HELP} One for each --data, in order. For several on one, write DOMAIN=TEACHER."
_OF_EPISODES = ("method", "ways", "shots", "queries", "max_ways", "max_support", "max_queries")


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give the command an option for each setting that it doesn't declare itself. They arrive in its `**settings`."""
    *parameters, _ = inspect.signature(command).parameters.values()
    distilling = command.__name__ == "distill"
    for model in (Settings, DomainSettings):
        for name, hint in setting_types(model, distilling, with_help=True).items():
            if name in command.__annotations__ or (distilling and name in _OF_EPISODES):
                continue
            kind, about = get_args(hint)
            text, default = about.description, getattr(model, name)
            if get_origin(kind) is Literal:
                kind, text = str, f"{text} One of {', '.join(get_args(kind))}."
            option = Option(help=text, show_default=default is not None and str(default).lower())
            command.__annotations__[name] = annotation = Annotated[kind | None, option]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


@_with_settings
def train(
    data: Data,
    out: Out,
    method: Annotated[
        str | None, Option(help=f"{', '.join(TRAINABLE)}, or module:name.", show_default=Settings.method)
    ] = None,
    backbone: Annotated[
        list[str] | None, Option(help=f"{_NETWORK_HELP} Repeat it for urt's teachers.", show_default=Settings.backbone)
    ] = None,
    preset: Preset = None,
    config: Config = None,
    checkpoint_every: CheckpointEvery = 500,
    compile: Compile = False,
    enlarge: Enlarge = False,
    device: Device = None,
    skip_unreadable: SkipUnreadable = False,
    bit_depth: BitDepth = None,
    **settings: Any,
) -> None:
    """Train a teacher on one domain (SDL), one backbone on several (MDL), or a --method, with its own defaults."""
    settings |= {"preset": preset, "config": config, "checkpoint_every": checkpoint_every, "device": device}
    settings |= {"compile": compile, "enlarge": enlarge}
    um.train(
        data, out, method=method, backbone=backbone, skip_unreadable=skip_unreadable, bit_depth=bit_depth, **settings
    )
    note(f"The best checkpoint is {out / 'best.pt'}")


@_with_settings
def distill(
    data: Data,
    teachers: Annotated[list[str], Option(help=_TEACHERS_HELP)],
    out: Out,
    backbone: Annotated[str | None, Option(help=_NETWORK_HELP, show_default="resnet18, or the first teacher's")] = None,
    preset: Preset = None,
    config: Config = None,
    checkpoint_every: CheckpointEvery = 500,
    compile: Compile = False,
    enlarge: Enlarge = False,
    device: Device = None,
    skip_unreadable: SkipUnreadable = False,
    bit_depth: BitDepth = None,
    **settings: Any,
) -> None:
    """Distil teachers into one backbone (URL)."""
    settings |= {"preset": preset, "config": config, "checkpoint_every": checkpoint_every, "device": device}
    settings |= {"compile": compile, "enlarge": enlarge}
    um.distill(data, teachers, out, backbone=backbone, skip_unreadable=skip_unreadable, bit_depth=bit_depth, **settings)
    note(f"The best checkpoint is {out / 'best.pt'}")
