"""Progress and notes, on standard error."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def _silent() -> bool:
    return os.environ.get("RANK", "0") != "0"


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> Any:
    """A bar that appears after a second, and that a log file receives only now and then."""
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(items, title, delay=1, mininterval=interval, maxinterval=60, disable=_silent(), **options)


def note(message: str) -> None:
    if not _silent():
        tqdm.write(message, file=sys.stderr)
