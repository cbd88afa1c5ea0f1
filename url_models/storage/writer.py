"""The one writer of files. `claim` refuses a path before any work, and `atomic` puts a whole file there after it."""

import codecs
import fcntl
import io
import json
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from url_models.errors import UserError, require_choice
from url_models.storage.reader import PathLike, read_json, read_tensors, user_path

STORE_FILES = ("manifest.json", "pixels.npy", "index.npy", "checksums.npy", "unfinished.json", "unfinished.log")
RUN_FILES = ("settings.json", "best.pt", "last.pt", "events.out.tfevents.*")
_SCRATCH_FILES = ".url-models-*.partial"
_STALE_SECONDS = 24 * 3600  # a younger scratch file may belong to a command that is still writing


def claim(path: PathLike, kind: str, inputs: Iterable[PathLike] = ()) -> Path:
    """Refuse to write this kind of file at `path` if that would lose something or can't be done. Changes nothing."""
    path = user_path(path)
    real = _real_path(path)
    if real.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file to write.")
    if is_stream(path):
        return path
    owner = folder_kind(real.parent)
    if any(fnmatch(real.name, name) for name in {"store": STORE_FILES, "run": RUN_FILES}.get(owner or "", ())):
        raise UserError(f"{path} is one of the {owner}'s own files. Write the {kind} elsewhere.")
    if real.exists():
        _require_no_input(path, inputs, kind)
        if (found := file_kind(real)) not in (None, kind):
            raise UserError(f"{path} holds a {found} file, which the {kind} would replace. Give another name.")
        if not os.access(real, os.W_OK, effective_ids=True):
            raise UserError(f"Can't write {path}: it is read-only. Give another name, or change its permissions.")
    _require_writable(real.parent, path)
    return path


def claim_folder(path: PathLike, kind: str, inputs: Iterable[PathLike] = ()) -> Path:
    """Refuse to write a "run", a "store" or "copies" in this folder if that would lose something or can't be done."""
    path = user_path(path)
    real = _real_path(path)
    if real.exists() and not real.is_dir():
        raise UserError(f"{path} is a file. Give a folder for the {kind}.")
    if (found := folder_kind(real)) not in (None, kind):
        raise UserError(f"{path} holds a {found}. Give another folder for the {kind}.")
    listed = list(inputs)
    for name in RUN_FILES if kind == "run" else STORE_FILES:
        if (path / name).exists():
            _require_no_input(path / name, listed, kind)
    _require_writable(real, path)
    return path


@contextmanager
def locked(folder: Path, activity: str) -> Iterator[None]:
    """Keep other processes out of a run's or a store's folder, and clear what a killed one left there."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
        except Timeout as error:
            raise UserError(f"Another process is {activity} {folder}. Wait for it, or stop it.") from error
        except (OSError, NotImplementedError):  # some network file systems have no locks
            pass
        for scratch in folder.glob(_SCRATCH_FILES):
            if scratch.is_file() and time.time() - scratch.stat().st_mtime > _STALE_SECONDS:
                scratch.unlink()
        yield


@contextmanager
def in_turn(path: PathLike) -> Iterator[None]:
    """Wait for any other process that is changing a file in this file's folder. Locking the folder leaves no trace."""
    with ExitStack() as stack:
        with suppress(OSError):  # there may be no such folder yet, or a file system with no locks
            folder = os.open(os.path.dirname(os.path.realpath(user_path(path))), os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout."""
    return path.exists() and not path.is_file() and not path.is_dir()


def folder_kind(path: Path) -> str | None:
    """A store that has lost one of its files is still known as one."""
    if (path / "unfinished.json").exists() or sum((path / name).exists() for name in STORE_FILES[:3]) > 1:
        return "store"
    return "run" if file_kind(path / "settings.json") == "settings" else None


def _real_path(path: Path) -> Path:
    try:
        with suppress(FileNotFoundError):
            os.stat(os.path.abspath(path))
    except (OSError, ValueError) as error:
        raise UserError(f"Can't write {path}: {getattr(error, 'strerror', error)}. Give another path.") from error
    return Path(os.path.realpath(path))


def _require_no_input(path: Path, inputs: Iterable[PathLike], kind: str) -> None:
    """Refuse to replace an input. The files themselves are compared, so that no link or other spelling hides one."""
    target = path.stat()
    for file in inputs:
        with suppress(OSError):
            if os.path.samestat(target, os.stat(file)):
                raise UserError(f"{path} is an input, which the {kind} would replace. Give another name.")


def _require_writable(folder: Path, path: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=next(parent for parent in (folder, *folder.parents) if parent.exists())).close()
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror}. Give a path in another folder.") from error


def file_kind(path: Path) -> str | None:
    """Return which of our kinds a file holds, or None. A damaged file has none, so that a new one may replace it."""
    if not path.is_file():
        return None
    with suppress(UserError, OSError), path.open("rb") as file:
        head = file.read(300).removeprefix(codecs.BOM_UTF8)
        if head.startswith((b"path,label,confidence", b"text,label,confidence")):
            return "predictions"
        if b",label,review_action," in head:
            return "corrections"
        if b"<title>Few-shot results</title>" in head:
            return "report"
        if b"<title>Classifier review</title>" in head:
            return "review"
        if head.startswith((b"PK", b"\x80")) or b"{" in head[:8]:
            content = read_json(path) if b"{" in head[:8] else read_tensors(path)
            keys = content.keys() if isinstance(content, dict) else ()
            if "state_dict" in keys:
                return "checkpoint"  # the authors'
            if "format" in keys:
                return str(content["kind"]) if "kind" in keys else "results" if "domains" in keys else None
    return None


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch file that takes the place of `path`, or of what it links to, once it is whole.

    Each writer has its own, so of two at once the later wins whole. A pipe or device is sent the finished content.
    """
    path = user_path(path)
    real = Path(os.path.realpath(path))
    folder = Path(tempfile.gettempdir()) if is_stream(path) else real.parent
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / _SCRATCH_FILES.replace("*", secrets.token_hex(8))
    try:
        scratch.touch(0o600 if path.exists() else 0o666, exist_ok=False)
        yield scratch
        with scratch.open("rb") as written:
            if is_stream(path):
                with path.open("wb") as stream:
                    return shutil.copyfileobj(written, stream)
            os.fsync(written.fileno())
        with suppress(OSError):  # there may be no earlier file, or a file system with no modes
            shutil.copymode(real, scratch)
            os.chown(scratch, real.stat().st_uid, real.stat().st_gid)
        scratch.replace(real)
    except OSError as error:
        if error.filename in (None, str(scratch)):  # a full disk names no file
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_files(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Do as `atomic` does for files in one folder that refer to each other by name, which their scratch files have."""
    with ExitStack() as stack:
        scratches = [stack.enter_context(atomic(path)) for path in paths]
        folder = stack.enter_context(tempfile.TemporaryDirectory(".partial", ".url-models-", scratches[0].parent))
        yield (named := [Path(folder, path.name) for path in paths])
        for file, scratch in zip(named, scratches, strict=True):
            shutil.move(file, scratch)


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: PathLike, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def as_text(value: object) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads it.

    A text that starts so already gets one more, so that taking one away always gives it back.
    """
    text = str(value)
    return f"'{text}" if re.match(r"'*(\s*[=+\-@]|[\t\r])", text) and not re.fullmatch(r"-\d+(\.\d+)?", text) else text


def picture_format(path: PathLike) -> str:
    suffix = Path(path).suffix.lower()
    require_choice("picture suffix", suffix, (".png", ".jpg", ".jpeg", ".svg", ".pdf"))
    return suffix[1:]


def write_figure(path: PathLike, figure: Any) -> None:
    with atomic(path) as scratch:
        figure.savefig(scratch, format=picture_format(path), dpi=130)


def write_tensors(path: PathLike, content: dict[str, Any]) -> None:
    write_tensors_together({user_path(path): content})


def write_tensors_together(files: dict[Path, dict[str, Any]]) -> None:
    """Write several files, none of which takes its place before all are whole."""
    with ExitStack() as stack:
        for path, content in files.items():
            torch.save(content, buffer := io.BytesIO())  # torch's own file writer hides the cause of a failed write
            stack.enter_context(atomic(path)).write_bytes(buffer.getbuffer())
