"""Stored files: written atomically, versioned, and read without running pickled code."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from url_models.errors import UserError, require_choice

PathLike = str | os.PathLike[str]

# The authors' checkpoints hold NumPy scalars, pickled under NumPy 1's module name.
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
_NUMPY_GLOBALS: list[Any] = [
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    (_NUMPY_SCALAR, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float64", "float32", "int64", "int32", "bool")),
]


def prepare_output(path: PathLike) -> Path:
    """Make the file's folder now, so that a bad path fails before the work and not after it."""
    path = Path(path)
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only once it is written in full."""
    path = prepare_output(path)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.filename is None:  # a full disk names no file
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: PathLike, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def picture_format(path: PathLike) -> str:
    suffix = Path(path).suffix.lower()
    require_choice("picture suffix", suffix, (".png", ".jpg", ".jpeg", ".svg", ".pdf"))
    return suffix[1:]


def write_figure(path: PathLike, figure: Any) -> None:
    with atomic(path) as scratch:
        figure.savefig(scratch, format=picture_format(path), dpi=130)


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error


def write_tensors(path: PathLike, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch's own file writer hides the cause of a failed write
    torch.save(content, buffer)
    with atomic(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())


def read_tensors(path: PathLike) -> Any:
    with Path(path).open("rb") as file, torch.serialization.safe_globals(_NUMPY_GLOBALS):
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise UserError(
                f"{path} is corrupt, is not a PyTorch file, or holds pickled code, which is never run. "
                "Copy or download it again."
            ) from error


def require_format(content: Any, path: PathLike, kind: str, newest: int) -> None:
    """Refuse a file of another kind, or one written by a later release."""
    if not (isinstance(content, dict) and isinstance(content.get("format"), int) and content.get("kind", kind) == kind):
        raise UserError(f"{path} is not a url-models {kind} file.")
    if content["format"] > newest:
        raise UserError(
            f"{path} has {kind} format {content['format']}, and this release reads up to {newest}. Upgrade fastkernels."
        )
