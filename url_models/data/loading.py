"""Domains from the paths that users give."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from url_models.data import store
from url_models.data.domain import Domain
from url_models.data.folders import clean_name, load_folder
from url_models.data.images import ImageReader
from url_models.data.specification import SPECIFICATION
from url_models.errors import UserError
from url_models.storage.reader import PathLike, user_path

DomainLike = Domain | PathLike


def name_and_path(source: PathLike) -> tuple[str | None, Path]:
    """Split `name=path`. A path that exists is a path, even with an equals sign in it."""
    name, equals, path = os.fspath(source).partition("=")
    if equals and name and os.sep not in name and not Path(source).exists():
        return name, user_path(path)
    return None, user_path(source)


def load_domain(
    source: DomainLike,
    name: str | None = None,
    *,
    skip_unreadable: bool = False,
    bit_depth: int | None = None,
    unlabelled: bool = False,
) -> Domain:
    """Open an image folder or a store.

    Args:
        source: Its path, or `name=path`. A folder is laid out as `[split/][group/]class/image`.
        name: By default, the folder's or the store's.
        skip_unreadable: Count and leave out the images that don't decode.
        bit_depth: How many bits of 16-bit files are in use.
        unlabelled: Allow a folder of images with no class folders, which `distill` can learn from.

    Returns:
        A `Domain`, which reads its images when they are asked for.

    Examples:
        >>> import url_models as um
        >>> um.load_domain("letters=data/alpha").name
        'letters'
    """
    return open_domain(source, ImageReader(bit_depth, skip_unreadable), name, unlabelled)


def open_domain(source: DomainLike, reader: ImageReader, name: str | None = None, unlabelled: bool = False) -> Domain:
    if isinstance(source, Domain):
        return replace(source, name=name) if name else source
    given_name, path = name_and_path(source)
    name = name or given_name
    if store.is_store(path):
        return load_domain(store.load_store(path), name)
    if (path / SPECIFICATION).exists() or any(path.glob(f"*/{SPECIFICATION}")):
        raise UserError(f"{path} holds Meta-Dataset records. Convert them once: url-models prepare {path} --out STORE")
    name = name or clean_name(Path(os.path.abspath(path)))
    return load_folder(path, name, reader, unlabelled)


def load_domains(
    sources: DomainLike | Iterable[DomainLike], reader: ImageReader, unlabelled: bool = False
) -> list[Domain]:
    """Open one domain per source, or several from a folder of stores. Two of one name are refused."""
    domains = []
    for source in [sources] if isinstance(sources, Domain | str | os.PathLike) else sources:
        inner: list[DomainLike] = []
        if not isinstance(source, Domain):
            inner += sorted(filter(store.is_store, user_path(source).glob("*")))
        domains += [open_domain(part, reader, unlabelled=unlabelled) for part in inner or [source]]
    if not domains:
        raise UserError("No data was given. Name at least one image folder or store.")
    name, count = Counter(domain.name for domain in domains).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} domains are named {name!r}. Name them apart with --data name=path.")
    return domains


def files_of(domains: Iterable[Domain]) -> list[str]:
    return [file for domain in domains for file in domain.files]
