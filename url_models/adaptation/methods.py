"""The methods by name, and a `Method` from whatever stands for one."""

import ast
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import url_models.choices as choices
from url_models.adaptation.foreign import readable
from url_models.adaptation.method import Method
from url_models.adaptation.task import Task
from url_models.errors import UserError, first_line, require_choice
from url_models.options import as_table


def _imported_all(places: dict[str, str]) -> dict[str, type[Method]]:
    return {name: pkgutil.resolve_name(f"url_models.methods.{place}") for name, place in places.items()}


METHODS, OBJECTIVES = _imported_all(choices.METHODS), _imported_all(choices.OBJECTIVES)

# A name with any options, a Method or its class, a function of (features, labels), or a scikit-learn estimator.
MethodLike = str | Method | Callable[..., Any] | Any


def as_method(method: MethodLike, /, **options: Any) -> Method:
    """`options` override those in the method's text, as in `mokd:gamma=1` or `module:name:gamma=1`."""
    return _as_method(method, options, METHODS)


def as_trainable(method: MethodLike) -> Method:
    chosen = _as_method(method, {}, OBJECTIVES | METHODS)
    if chosen.training is None:
        raise UserError(
            f"{chosen.name} has nothing to train: give it to evaluate or fit. Choose from: {', '.join(trainable())}."
        )
    return chosen


def trainable() -> list[str]:
    return [name for name, each in (OBJECTIVES | METHODS).items() if each.training is not None]


def _as_method(method: MethodLike, options: dict[str, Any], known: dict[str, type[Method]]) -> Method:
    written: dict[str, str] = {}
    if isinstance(method, str):
        method, written = _parsed(method, known)
    if isinstance(method, type) and issubclass(method, Method):
        method = method()
    if isinstance(method, Method):
        return method.with_options(**written | options)
    return _Borrowed(method, {name: _literal(text) for name, text in written.items()} | options)


def _parsed(text: str, known: dict[str, type[Method]]) -> tuple[Any, dict[str, str]]:
    name, *parts = (part.strip() for part in text.split(":"))
    if name not in known and parts and "=" not in parts[0]:
        found = _imported(f"{name}:{parts.pop(0)}")
    else:
        require_choice("method", name, known)
        found = known[name]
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


class _Borrowed(Method):
    """A function of (features, labels), or an estimator, which is cloned for each task."""

    def __init__(self, source: Any, arguments: dict[str, Any]) -> None:
        self.name, self._source = getattr(source, "__name__", type(source).__name__), source
        super().__init__(teachers=arguments.pop("teachers", "concat"))
        self._arguments = arguments
        try:
            if hasattr(source, "fit") and hasattr(source, "predict"):
                self._fit = partial(_fit_clone, _estimator(source, arguments))
            else:
                self._fit = partial(source, **arguments)
                inspect.signature(source).bind(None, None, **arguments)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"Can't use {self.name} as a method: {first_line(error)}. "
                "Give a name, a Method, a function of (features, labels) or a scikit-learn estimator."
            ) from error

    def __repr__(self) -> str:
        return f"{self._source if hasattr(self._source, 'get_params') else self.name} {self._arguments} {self.teachers}"

    @property
    def options(self) -> dict[str, Any]:
        """Those of its keywords that a file can hold."""
        return {name: each for name, each in self._arguments.items() if type(each) in (bool, int, float, str)}

    @property
    def given(self) -> dict[str, Any]:
        return {**self._arguments, "teachers": self.teachers}

    def checked_options(self, options: Any) -> dict[str, Any]:
        """Any but `teachers` are for the function or estimator to check."""
        own = {name: each for name, each in as_table(options, self.name).items() if name == "teachers"}
        return dict(options) | super().checked_options(own)

    def with_options(self, **options: Any) -> "_Borrowed":
        return _Borrowed(self._source, self.given | options)

    def resolved(self, *fallbacks: Mapping[str, Any]) -> "_Borrowed":
        found = {name: each for layer in fallbacks for name, each in layer.items()}
        return _Borrowed(self._source, found | self.given)

    @property
    def source(self) -> Any:
        return self._source

    def fit(self, task: Task) -> Any:
        return self._fit(readable(task.features), readable(task.labels))


def _estimator(source: Any, arguments: dict[str, Any]) -> Any:
    from sklearn.base import clone

    if isinstance(source, type):
        return source(**arguments)
    return clone(source).set_params(**arguments) if arguments else source


def _fit_clone(estimator: Any, features: Any, labels: Any) -> Any:
    from sklearn.base import clone

    fitted = clone(estimator, safe=False)
    fitted.fit(features.numpy(force=True), labels.numpy(force=True))
    return fitted
