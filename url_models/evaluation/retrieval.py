"""Recall@k over a whole split: how often an image has one of its own class among its k nearest by cosine."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.backbones.checks import require_finite
from url_models.backbones.loading import BackboneLike, Transform, as_backbones, listed, name_of
from url_models.data.domain import Domain, ImageRanges
from url_models.data.images import ImageReader
from url_models.data.loading import DomainLike, files_of, load_domains
from url_models.data.preprocessing import Preprocessing
from url_models.devices import DeviceLike
from url_models.errors import UserError, printable, require_choice, some_of
from url_models.evaluation.classes import declared_seen, tested_classes
from url_models.evaluation.earlier import write_results
from url_models.evaluation.sizes import SAMPLE, require_detail, size_entries
from url_models.limits import require_at_least
from url_models.methods.fitting import combined
from url_models.progress import note, progress
from url_models.storage.formats import RetrievalFile
from url_models.storage.reader import PathLike, with_checksum
from url_models.storage.writer import claim, picture_format, write_figure

BLOCK = 4096  # images whose features are in memory at once, on each side of the product
_PICTURE_ROWS, _PICTURE_NEIGHBOURS = 4, 8
# A query and then its neighbours: their numbers, and which of them are of its class.
Example = tuple[Domain, np.ndarray, np.ndarray]
Embed = Callable[[np.ndarray], Tensor]  # from image numbers to unit rows


def retrieve(
    backbone: BackboneLike | Sequence[BackboneLike],
    data: DomainLike | Iterable[DomainLike],
    *,
    ks: Sequence[int] = (1, 2, 4, 8),
    split: str | None = None,
    teachers: str = "concat",
    transform: Transform | None = None,
    image_size: int | None = None,
    enlarge: bool = False,
    seen: str | Iterable[str] = (),
    device: DeviceLike = None,
    skip_unreadable: bool = False,
    bit_depth: int | None = None,
    out: PathLike | None = None,
    picture: PathLike | None = None,
) -> dict[str, Any]:
    """Recall@k by cosine: how often one of an image's k nearest other images is of its class.

    Args:
        backbone: Anything that `load_backbone` takes, your own module, or a list of several teachers.
        data: Image folders, stores or `Domain`s.
        ks: The values of k.
        split: `"train"`, `"val"`, `"test"` or `"all"`. By default the test classes, or all of a small domain's,
            without any that the backbone was trained or validated on.
        teachers: Several teachers' unit features are joined by `"concat"`, or added by `"sum"`.
        transform: Makes your own module's input from a Pillow image.
        image_size: Run the backbone on each whole image, squashed into a square of this side.
        enlarge: Allow a store that shrank its images below the backbone's size.
        seen: Domains whose training classes the backbone has seen, if it keeps no record of that.
        device: By default the best one present.
        skip_unreadable: Count and leave out the images that don't decode.
        bit_depth: How many bits of 16-bit files are in use.
        out: A JSON file for the result, which `report` takes. Another run's is kept, as in `evaluate`.
        picture: A file for a few queries and their neighbours.

    Returns:
        A dict whose `["domains"][name]["recall"]` has the percentage for each k.

    Examples:
        >>> import url_models as um
        >>> len(um.retrieve("runs/alpha", "data/beta", ks=[1, 5])["domains"]["beta"]["recall"])
        2
    """
    for k in ks or [0]:
        require_at_least(1, k=k)
    require_choice("way to combine teachers", teachers, ("concat", "sum"))
    if picture is not None:
        picture_format(picture)
    domains = load_domains(data, ImageReader(bit_depth, skip_unreadable))
    sources, seen = listed(backbone), declared_seen(seen, domains)
    networks = as_backbones(sources, transform, device, image_size)
    if teachers == "sum" and len(widths := {network.width() for network in networks}) > 1:
        raise UserError(f"Summed features need one width, but they have {some_of(sorted(widths))}. Use concat.")
    chosen = [tested_classes(domain, split, networks, seen, least=2) for domain in domains]
    ranges = [ImageRanges(tested.domain, tested.domain.class_numbers(tested.split)) for tested in chosen]
    for tested, images in zip(chosen, ranges, strict=True):
        if len(images) < 2:
            raise UserError(
                f"{tested.domain.name} has {len(images)} images in {tested.in_words()}. Choose another --split."
            )
    if not enlarge:
        require_detail(domains, networks)
    inputs = [*files_of(domains), *(file for network in networks for file in network.files)]
    outputs = [
        claim(path, kind, inputs) for kind, path in (("retrieval", out), ("picture", picture)) if path is not None
    ]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise UserError(f"--out and --picture both name {out}. Give each a file of its own.")
    settings = {"backbone": list(map(name_of, sources)), "teachers": teachers if len(networks) > 1 else None}
    results: dict[str, Any] = RetrievalFile.header() | {"settings": settings, "domains": {}}
    examples: list[Example] = []
    for tested, images in zip(chosen, ranges, strict=True):
        domain = tested.domain
        note(f"{domain.name}: {len(images)} images in {tested.in_words()}")
        sizes = size_entries(domain, images.locate(np.linspace(0, len(images) - 1, SAMPLE).astype(int))[0], networks)
        recall, shown = _search(partial(_features, networks, teachers, domain), domain, images, sorted(set(ks)))
        results["domains"][domain.name] = {**tested.entries(), **sizes, "images": len(images), "recall": recall}
        examples += shown
    results = with_checksum(results)
    if out is not None:
        write_results(outputs[0], results)
    if picture is not None:
        write_figure(picture, _draw(examples))
    return results


def _features(backbones: list[Backbone], teachers: str, domain: Domain, numbers: np.ndarray) -> Tensor:
    parts = [backbone.embed_domain(domain, numbers).to(backbones[0].device) for backbone in backbones]
    for part in parts:
        require_finite(part, f"The features of {domain.name}")
    return functional.normalize(combined(parts, teachers))


def _search(embed: Embed, domain: Domain, images: ImageRanges, ks: list[int]) -> tuple[Any, list[Example]]:
    shown = np.unique(np.linspace(0, len(images) - 1, _PICTURE_ROWS + 2)[1:-1].astype(int))
    # A name in two splits is one class.
    _, names = np.unique([image_class.name for image_class in domain.classes], return_inverse=True)
    hits, examples = np.zeros(len(ks)), []
    for positions in _neighbours(embed, domain, images, min(len(images) - 1, max(*ks, _PICTURE_NEIGHBOURS))):
        numbers = images.locate(positions)[0]
        labels = names[domain.starts.searchsorted(numbers, "right") - 1]
        same = labels == labels[:, :1]
        hits += [same[:, 1 : k + 1].any(1).sum() for k in ks]
        examples += [(domain, numbers[row], same[row]) for row in np.flatnonzero(np.isin(positions[:, 0], shown))]
    return {str(k): 100 * float(count) / len(images) for k, count in zip(ks, hits, strict=True)}, examples


def _neighbours(embed: Embed, domain: Domain, images: ImageRanges, count: int) -> Iterator[np.ndarray]:
    """Yield blocks of rows: an image's position, then its nearest images' positions.

    Features wait in a temporary folder.
    """
    starts = range(0, len(images), BLOCK)
    with tempfile.TemporaryDirectory() as folder:
        for start in starts:
            features = embed(images.locate(np.arange(start, min(start + BLOCK, len(images))))[0])
            np.save(Path(folder, f"{start}.npy"), features.numpy(force=True))

        def block(start: int) -> Tensor:
            return torch.from_numpy(np.load(Path(folder, f"{start}.npy"))).to(features.device)

        for start in progress(starts, f"searching {domain.name}"):
            queries = block(start)
            best, where = queries[:, :0], queries[:, :0].long()
            for other in starts:
                similarity = queries @ block(other).T
                if other == start:
                    similarity.fill_diagonal_(-torch.inf)
                values, places = similarity.topk(min(count, similarity.shape[1]))
                best, order = torch.cat([best, values], 1).sort(dim=1, descending=True, stable=True)
                best, where = best[:, :count], torch.cat([where, other + places], 1).gather(1, order[:, :count])
            yield np.column_stack([start + np.arange(len(queries)), where.numpy(force=True)])


def _draw(examples: list[Example]) -> Any:
    from matplotlib.figure import Figure

    across = 1 + _PICTURE_NEIGHBOURS
    figure = Figure(figsize=(across + 0.4, len(examples) + 0.6), layout="constrained")
    figure.suptitle(
        "A query, then its nearest images: solid blue for its own class, dashed red for another", fontsize=10
    )
    for row, (domain, numbers, same) in enumerate(examples):
        tiles = Preprocessing(96, "antialias").resized(domain.read(numbers[:across])).round().byte().permute(0, 2, 3, 1)
        for column, tile in enumerate(tiles):
            axes = figure.add_subplot(len(examples), across, row * across + column + 1, xticks=[], yticks=[])
            axes.imshow(tile.numpy())
            if column:
                colour, line = ("tab:blue", "-") if same[column] else ("tab:red", "--")
                axes.spines[:].set(color=colour, linestyle=line, linewidth=3)
            else:
                axes.set_ylabel(printable(domain.name), fontsize=8, parse_math=False)
    return figure
