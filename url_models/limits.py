"""The greatest value of each numeric option. All lie far above real use, and docs/limits.md lists them."""

from typing import Any

from url_models.errors import UserError

MOST = {
    "batch_size": 100_000,
    "bit_depth": 16,
    "episodes": 1_000_000,
    "image_size": 4096,
    "seed": 2**64 - 1,
    "val_episodes": 1_000_000,
}
MAX_WAYS, MAX_SUPPORT, MAX_QUERIES = 50, 500, 10  # in one of Meta-Dataset's episodes
MOST_CHARACTERS = 100_000  # of one text
MOST_OF_ANY_OTHER = 10**9
MOST_METHOD_STEPS = 1_000_000
MOST_HISTORY_ENTRIES = 10**9  # (steps + 1) · d², where a method keeps each step's weights


def require_within(name: str, value: Any, least: float, most: float) -> None:
    if not value >= least:
        raise UserError(f"{name} must be at least {least}, but is {value}.")
    if value > most:
        raise UserError(f"{name} must be at most {most:,}, but is {value}.")


def require_at_least(least: float, **values: float | None) -> None:
    """Refuse any of the named numbers that is given, and is below `least` or above that name's limit."""
    for name, value in values.items():
        if value is not None:
            require_within(name, value, least, MOST.get(name, MOST_OF_ANY_OTHER))
