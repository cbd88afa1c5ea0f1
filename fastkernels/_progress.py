"""A bar on standard error, for work that takes over a second. It needs tqdm, and a terminal or a notebook."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from fastkernels._native.engine import Listener


def _tqdm(*arguments: Any, **options: Any) -> Any:
    from tqdm.auto import tqdm

    return tqdm(*arguments, delay=1, leave=False, disable=None, **options)


def counted(items: Iterable[Any], title: str, shown: bool) -> Iterable[Any]:
    return _tqdm(items, title) if shown and find_spec("tqdm") else items


@contextmanager
def bar(title: str, shown: bool) -> Iterator[Listener]:
    """Open a progress bar, and give a function that takes the share of the work that is done."""
    if not (shown and find_spec("tqdm")):
        yield lambda done: None
        return
    with _tqdm(desc=title, total=1.0, miniters=0, bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as shown_bar:
        yield lambda done: shown_bar.update(max(0.0, done - shown_bar.n))


def part_of(listener: Listener, start: float, share: float) -> Listener:
    """Return a listener for a step that is this share of the whole work."""
    return lambda done: listener(start + share * done)
