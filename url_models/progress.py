"""Progress and notes, on standard error."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tqdm import tqdm


class _LogLines(tqdm):  # type: ignore[misc]
    """A log file gets whole lines, since it can't redraw one."""

    @staticmethod
    def status_printer(file: Any) -> Callable[[str], None]:
        return lambda line: print(line, end="\n" if line else "", file=file, flush=True)


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def progress(items: Iterable[Any], title: str, **options: Any) -> Any:
    """A bar that appears after a second, and that a log file receives only now and then."""
    if sys.stderr.isatty():
        return tqdm(items, title, delay=1, disable=not is_first_process(), **options)
    options |= {"leave": False, "ncols": 0, "mininterval": 15, "maxinterval": 60}
    return _LogLines(items, title, delay=1, disable=not is_first_process(), **options)


def note(message: str) -> None:
    if is_first_process():
        (tqdm.write if sys.stderr.isatty() else print)(message, file=sys.stderr)
