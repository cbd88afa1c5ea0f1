"""Progress and notes, on standard error. A run never fails because they can't be written."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from url_models.errors import printable


class Forgiving:
    """A stream that drops what it can't write, as when its pipe has closed or its disk is full."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError, AttributeError):  # Python has None for a stream that started closed
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError, AttributeError):
            self.stream.flush()

    def isatty(self) -> bool:
        with suppress(ValueError, AttributeError):
            return bool(self.stream.isatty())
        return False

    def __eq__(self, other: object) -> bool:  # tqdm compares streams, to find its width and the bars to redraw
        return bool(self.stream == getattr(other, "stream", other))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class _LogLines(tqdm):  # type: ignore[misc]
    """A bar that writes whole lines, since a log file can't redraw one."""

    @staticmethod
    def status_printer(file: Any) -> Callable[[str], None]:
        return lambda line: print(line, end="\n" if line else "", file=file, flush=True)


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def progress(items: Iterable[Any], title: str, **options: Any) -> Any:
    """Wrap `items` in a bar that appears after a second, and that a log file receives only now and then."""
    options |= {"file": Forgiving(sys.stderr), "delay": 1, "disable": not is_first_process()}
    if options["file"].isatty():
        return tqdm(items, printable(title), **options)
    # A bar within another would move the cursor, unless it has the first position too.
    lines = {"leave": False, "position": 0, "ncols": 0, "mininterval": 15, "maxinterval": 60}
    return _LogLines(items, printable(title), **options | lines)


def note(message: str) -> None:
    if is_first_process():
        stream = Forgiving(sys.stderr)
        (tqdm.write if stream.isatty() else print)(printable(message), file=stream)  # type: ignore[operator]
