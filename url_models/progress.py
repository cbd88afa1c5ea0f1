"""Progress and notes, on standard error. A run never fails because they can't be written."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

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


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def progress(items: Iterable[Any], title: str, **options: Any) -> Any:
    """A bar that appears after a second, and that a log file receives only now and then."""
    from tqdm import tqdm  # here and below, so that the command's help does not wait for it

    from url_models.log_lines import LogLines

    options |= {"file": Forgiving(sys.stderr), "delay": 1, "disable": not is_first_process()}
    if options["file"].isatty():
        return tqdm(items, printable(title), **options)
    return LogLines(
        items, printable(title), **options | {"leave": False, "ncols": 0, "mininterval": 15, "maxinterval": 60}
    )


def note(message: str) -> None:
    from tqdm import tqdm

    if is_first_process():
        stream = Forgiving(sys.stderr)
        (tqdm.write if stream.isatty() else print)(printable(message), file=stream)  # type: ignore[operator]
