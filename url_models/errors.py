"""The one exception for mistakes that a user can put right, and the text that reaches a terminal."""

import difflib
import re
import warnings
from collections.abc import Iterable

# Control characters, line separators, marks that reverse the text, and the stand-ins for bytes that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    r"""Return one line that any terminal, font or encoding takes: `café\x1b` stays readable, and does nothing."""

    def escaped(found: re.Match[str]) -> str:
        code = ord(found[0])
        return f"\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else ascii(found[0])[1:-1]

    return _UNPRINTABLE.sub(escaped, str(text))


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy, and is all that the command prints.

    Examples:
        >>> import url_models as um
        >>> try:
        ...     um.load_domain("nowhere")
        ... except um.UserError as error:
        ...     print(error)
        The folder nowhere does not exist.
    """

    def __str__(self) -> str:
        return printable(super().__str__())


def warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=3)


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an error is a lack of memory. Torch reports the host's as a plain RuntimeError."""
    return isinstance(error, MemoryError) or bool(re.search("out of memory|can't allocate memory", str(error)))


def require_choice(kind: str, name: object, choices: Iterable[str]) -> None:
    """Refuse a name that is not among the choices, suggesting the nearest."""
    known = list(choices)
    if name not in known:
        nearest = difflib.get_close_matches(str(name), known, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(known) or 'none'}.")


def some_of(names: Iterable[object], most: int = 5) -> str:
    """Join the first few names and a count of the rest, for a message."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
