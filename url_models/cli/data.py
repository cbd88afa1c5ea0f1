"""`prepare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import url_models as um
from url_models.cli.shared import BitDepth, SkipUnreadable
from url_models.errors import printable

_SOURCE_HELP = (
    "An image folder, Meta-Dataset records, torchvision:NAME, or a download as NAME:FOLDER, for ilsvrc_2012, cu_birds, "
    "quickdraw, fungi or mscoco."
)


def prepare(
    source: Annotated[str, Argument(help=_SOURCE_HELP)],
    out: Annotated[Path, Option(help="The store's folder. A whole records folder gives one store each inside it.")],
    split: Annotated[str, Option(help="train, val, test or all.")] = "all",
    max_per_class: Annotated[int | None, Option(help="Keep at most this many images of a class, at random.")] = None,
    image_size: Annotated[int, Option(help="Larger images shrink to this square.")] = 84,
    resize: Annotated[str, Option(help="paper (as Meta-Dataset) or antialias.")] = "paper",
    invert: Annotated[bool, Option("--invert", help="Swap black and white, as Meta-Dataset's Omniglot has.")] = False,
    download_to: Annotated[Path, Option(help="Where downloads are kept.")] = Path("~/.cache/url-models"),
    skip_unreadable: SkipUnreadable = False,
    bit_depth: BitDepth = None,
) -> None:
    """Decode images once into a store. Run it again to carry on after an interruption, or to repair it."""
    for path in um.prepare(
        source=source,
        out=out,
        split=split,
        max_per_class=max_per_class,
        image_size=image_size,
        resize=resize,
        invert=invert,
        download_to=download_to,
        skip_unreadable=skip_unreadable,
        bit_depth=bit_depth,
    ):
        domain = um.load_domain(path)
        print(printable(f"{path}: {domain.name}, {len(domain.classes)} classes, {domain.starts[-1]} images"))
