"""Meta-Dataset's own lists, fetched once from its repository: each data set's classes, and ImageNet's duplicates."""

import http.client
import urllib.request
from pathlib import Path, PurePosixPath

from url_models.data.domain import Domain
from url_models.data.specification import read_specification
from url_models.errors import UserError, first_line
from url_models.storage.writer import atomic

# At one commit, so that the splits can never change.
REPOSITORY = (
    "https://raw.githubusercontent.com/google-research/meta-dataset/b95f66e42739b80b58cc22f0fffa0c97a34d7890"
    "/meta_dataset/dataset_conversion"
)
_SECONDS_TO_ANSWER = 30


def specification_of(name: str, download_to: Path) -> Domain:
    return read_specification(_fetched(f"dataset_specs/{name}_dataset_spec.json", download_to))


def imagenet_duplicates(download_to: Path) -> set[str]:
    """Return the names of ImageNet's files that other data sets have too. A line is `synset/file  # comment`."""
    files = [
        _fetched(f"ImageNet_{other}_duplicates.txt", download_to) for other in ("CUBirds", "Caltech101", "Caltech256")
    ]
    paths = (line.partition("#")[0].strip() for file in files for line in file.read_text("utf-8-sig").splitlines())
    return {PurePosixPath(path).name for path in paths if path}


def _fetched(name: str, download_to: Path) -> Path:
    path, address = download_to / "meta-dataset" / PurePosixPath(name).name, f"{REPOSITORY}/{name}"
    if not path.is_file():
        try:
            with urllib.request.urlopen(address, timeout=_SECONDS_TO_ANSWER) as response:
                content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise UserError(
                f"Can't download {address}: {first_line(error)}. "
                f"Check the connection, or put that file in {path.parent}."
            ) from error
        with atomic(path) as scratch:
            scratch.write_bytes(content)
    return path
