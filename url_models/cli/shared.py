"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Option

from url_models.methods.registry import METHODS

Data = Annotated[list[str], Option(help="An image folder, a store or a folder of stores, or NAME=PATH. Repeatable.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1.", show_default="the best present")]
SkipUnreadable = Annotated[bool, Option("--skip-unreadable", help="Count and pass over images that can't be read.")]
Amp = Annotated[bool, Option("--amp", help="Embed in bfloat16. It is slower on hardware that lacks it.")]
BitDepth = Annotated[int | None, Option(help="How many bits of 16-bit images are in use, such as 10 or 12.")]
Preset = Annotated[str | None, Option(help="`paper` gives the papers' settings, by Meta-Dataset's domain names.")]
Config = Annotated[Path | None, Option(help="A TOML file of settings, for all domains or for each.")]
Split = Annotated[str | None, Option(help="train, val, test or all.", show_default="test")]
Ways = Annotated[int | None, Option(help="Fix the classes in an episode.")]
Shots = Annotated[int | None, Option(help="Fix the support images per class.")]
Queries = Annotated[int | None, Option(help="Fix the query images per class.")]
ImageSize = Annotated[
    int | None, Option(help="Squash each whole image into this square.", show_default="the backbone's own")
]
Enlarge = Annotated[bool, Option("--enlarge", help="Allow a store that shrank its images below the backbone's size.")]
Seen = Annotated[list[str] | None, Option(help="A domain that a pretrained backbone was trained on. Repeatable.")]
BACKBONE_HELP = "A checkpoint or run folder, timm/NAME, or a Hugging Face vision model."
METHODS_HELP = f"From {', '.join(METHODS)}, or your own as module:name."
