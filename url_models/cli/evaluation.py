"""`evaluate`, `retrieve` and `report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import url_models as um
from url_models.cli import shared
from url_models.progress import is_first_process, note

Backbones = Annotated[list[str], Option(help=f"{shared.BACKBONE_HELP} Repeat it for several teachers.")]
_METHODS_HELP = f"Comma-separated, each with any options, as in mokd:gamma=1. {shared.METHODS_HELP}"


def evaluate(
    backbone: Backbones,
    data: shared.Data,
    methods: Annotated[list[str] | None, Option(help=_METHODS_HELP, show_default="ncc,pa,mokd")] = None,
    out: Annotated[Path, Option(help="Where the results go. Another run's are kept beside it.")] = Path("results.json"),
    episodes: Annotated[int, Option(help="For each domain and seed.")] = 600,
    protocol: Annotated[str, Option(help="standard, 5shot or 1shot.")] = "standard",
    split: shared.Split = None,
    seed: Annotated[list[int] | None, Option(help="Repeat it to average several.", show_default="0")] = None,
    ways: shared.Ways = None,
    shots: shared.Shots = None,
    queries: shared.Queries = None,
    preset: shared.Preset = None,
    config: shared.Config = None,
    curves: Annotated[bool, Option("--curves", help="Record the accuracy after each step.")] = False,
    batch_size: Annotated[int, Option(help="Images embedded at once.")] = 64,
    amp: shared.Amp = False,
    image_size: shared.ImageSize = None,
    enlarge: shared.Enlarge = False,
    seen: shared.Seen = None,
    device: shared.Device = None,
    skip_unreadable: shared.SkipUnreadable = False,
    bit_depth: shared.BitDepth = None,
) -> None:
    """Few-shot accuracy of each method, on the same episodes. Run it again to carry on after an interruption."""
    methods, seed = methods or ["ncc,pa,mokd"], seed or [0]
    results = um.evaluate(
        backbone=backbone,
        data=data,
        methods=methods,
        out=out,
        episodes=episodes,
        protocol=protocol,
        split=split,
        seed=seed,
        ways=ways,
        shots=shots,
        queries=queries,
        preset=preset,
        config=config,
        curves=curves,
        batch_size=batch_size,
        amp=amp,
        image_size=image_size,
        enlarge=enlarge,
        seen=seen or (),
        device=device,
        skip_unreadable=skip_unreadable,
        bit_depth=bit_depth,
    )
    if is_first_process():
        print(um.format_results(results))


def retrieve(
    backbone: Backbones,
    data: shared.Data,
    ks: Annotated[list[int] | None, Option("--k", help="Repeatable.", show_default="1, 2, 4 and 8")] = None,
    split: shared.Split = None,
    teachers: Annotated[
        str, Option(help="Several teachers' features are joined by concat, or added by sum.")
    ] = "concat",
    out: Annotated[Path | None, Option(help="A JSON file for the recalls, which report takes.")] = None,
    picture: Annotated[Path | None, Option(help="A PNG file for a few queries and their neighbours.")] = None,
    image_size: shared.ImageSize = None,
    enlarge: shared.Enlarge = False,
    seen: shared.Seen = None,
    device: shared.Device = None,
    skip_unreadable: shared.SkipUnreadable = False,
    bit_depth: shared.BitDepth = None,
) -> None:
    """Recall@k over a whole split."""
    found = um.retrieve(
        backbone=backbone,
        data=data,
        ks=ks or [1, 2, 4, 8],
        teachers=teachers,
        split=split,
        out=out,
        picture=picture,
        image_size=image_size,
        enlarge=enlarge,
        seen=seen or (),
        device=device,
        skip_unreadable=skip_unreadable,
        bit_depth=bit_depth,
    )
    print(um.format_results(found))


def report(
    results: Annotated[
        list[Path], Argument(help="From evaluate or retrieve. Name training seeds alike, as NAME=PATH.")
    ],
    out: Annotated[Path, Option(help="A page, or tables as .tex, .csv or .md.")] = Path("report.html"),
    published: Annotated[bool, Option("--published", help="Add the papers' figures, labelled as such.")] = False,
) -> None:
    """Tables, ranks and plots on one self-contained page, or the tables for a paper."""
    note(f"Wrote {um.report(results, out, published=published)}")
