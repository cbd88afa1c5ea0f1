"""The one exception for mistakes that a user can put right."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy, and is all that the command prints."""


def require_choice(kind: str, name: object, choices: Iterable[str]) -> None:
    """Refuse a name that is not among the choices, suggesting the nearest."""
    known = list(choices)
    if name not in known:
        nearest = difflib.get_close_matches(str(name), known, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(known) or 'none'}.")


def require_at_least(minimum: float, **values: float | None) -> None:
    """Refuse any of the named numbers that is given and is below the minimum or not finite."""
    for name, value in values.items():
        if value is not None and not minimum <= value < float("inf"):
            raise UserError(f"{name} must be at least {minimum} and finite, but is {value}.")


def some_of(names: Iterable[object], most: int = 5) -> str:
    """The first few names and a count of the rest, for a message."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
