"""A `Method` from whatever stands for one."""

import ast
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from url_models.errors import UserError, first_line, require_choice
from url_models.methods.base import Method
from url_models.methods.external import External
from url_models.methods.registry import METHODS, TRAINABLE, method_class

# A name with any options, a Method or its class, a function of (features, labels), or a scikit-learn estimator.
MethodLike = str | Method | Callable[..., Any] | Any


def as_method(method: MethodLike, /, **options: Any) -> Method:
    """Return the `Method`. `options` override those in the method's text, such as `mokd:gamma=1`."""
    return _as_method(method, options, METHODS)


def as_trainable(method: MethodLike) -> Method:
    chosen = _as_method(method, {}, TRAINABLE | METHODS)
    if chosen.training is None:
        raise UserError(
            f"{chosen.name} has nothing to train: give it to evaluate or fit. Choose from: {', '.join(TRAINABLE)}."
        )
    return chosen


def _as_method(method: MethodLike, options: dict[str, Any], known: dict[str, str]) -> Method:
    written: dict[str, str] = {}
    if isinstance(method, str):
        method, written = _parsed(method, known)
    if isinstance(method, type) and issubclass(method, Method):
        method = method()
    if isinstance(method, Method):
        return method.with_options(**written | options)
    return External(method, {name: _literal(text) for name, text in written.items()} | options)


def _parsed(text: str, known: dict[str, str]) -> tuple[Any, dict[str, str]]:
    name, *parts = (part.strip() for part in text.split(":"))
    if name not in known and parts and "=" not in parts[0]:
        found = _imported(f"{name}:{parts.pop(0)}")
    else:
        require_choice("method", name, known)
        found = method_class(name)
    options: dict[str, str] = {}
    for key, equals, value in (map(str.strip, part.partition("=")) for part in parts):
        if not equals or key in options:
            raise UserError(f"Write each option of {text!r} once, as in mokd:gamma=1:search=both.")
        options[key] = value
    return found, options


def _imported(place: str) -> Any:
    try:
        return pkgutil.resolve_name(place)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Can't import the method {place!r}: {first_line(error)}. "
            "Write module:name, with the module in this folder or installed."
        ) from error


def _literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    return text
