"""Reading stored files: checked against their checksums, and without running pickled code."""

import hashlib
import json
import os
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from url_models.errors import UserError, is_out_of_memory

PathLike = str | os.PathLike[str]

# The authors' checkpoints hold NumPy scalars, pickled under NumPy 1's module name.
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
_NUMPY_GLOBALS: list[Any] = [
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    (_NUMPY_SCALAR, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float64", "float32", "int64", "int32", "bool")),
]
_ALLOWING = threading.Lock()
_FOLDER_ATTRIBUTE = 0x10  # of an entry in a zip file


def user_path(path: PathLike) -> Path:
    """Return the path with `~` expanded. That of an unknown user stays as it is."""
    return Path(os.path.expanduser(path))


def with_checksum(content: dict[str, Any]) -> dict[str, Any]:
    """Add a checksum of the values, so that an editor's line endings and indentation don't count."""
    values = {key: value for key, value in content.items() if key != "checksum"}
    return {**values, "checksum": hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]}


def read_json(path: PathLike, remedy: str = "Copy it again.") -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. {remedy}") from error


def read_tensors(path: PathLike, remedy: str = "Copy or download it again.") -> Any:
    with Path(path).open("rb") as file, _numpy_allowed():
        try:
            _verify_archive(file)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise nearly anything
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"{path} is corrupt, is not a PyTorch file, or holds pickled code, which is never run. {remedy}"
            ) from error


@contextmanager
def _numpy_allowed() -> Iterator[None]:
    """Torch's list is global, and leaving its block removes whatever was given, even if the caller had added that."""
    with _ALLOWING:
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([entry for entry in _NUMPY_GLOBALS if entry not in allowed]):
            yield


def _verify_archive(file: BinaryIO) -> None:
    """Check a file's CRCs.

    Torch writes a checksum for each entry, and reads none. Its older format, the authors', has none.
    """
    if file.read(2) != b"PK":
        return
    with zipfile.ZipFile(file) as archive:
        # Torch reads an entry that is marked as a folder as uninitialised memory.
        if any(entry.file_size and entry.external_attr & _FOLDER_ATTRIBUTE for entry in archive.infolist()):
            raise zipfile.BadZipFile("an entry is marked as a folder")
        # All are zero where a program has turned them off.
        if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {name} is wrong")
