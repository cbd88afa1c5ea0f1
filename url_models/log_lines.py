"""A progress bar for log files."""

from collections.abc import Callable
from typing import Any

from tqdm import tqdm


class LogLines(tqdm):  # type: ignore[misc]
    """A log file gets whole lines, since it can't redraw one."""

    @staticmethod
    def status_printer(file: Any) -> Callable[[str], None]:
        return lambda line: print(line, end="\n" if line else "", file=file, flush=True)
