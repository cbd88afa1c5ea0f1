"""Functions and scikit-learn estimators as methods."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from url_models.errors import UserError, first_line
from url_models.methods.base import Method
from url_models.methods.refitted import readable
from url_models.methods.task import Task
from url_models.options import as_table


class External(Method):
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
        """The keywords that a file can hold."""
        return {
            name: argument for name, argument in self._arguments.items() if type(argument) in (bool, int, float, str)
        }

    def _given(self) -> dict[str, Any]:
        return {**self._arguments, "teachers": self.teachers}

    def _checked(self, options: Any) -> dict[str, Any]:
        """Check `teachers`. The function or estimator checks the other options itself."""
        own = {name: value for name, value in as_table(options, self.name).items() if name == "teachers"}
        return dict(options) | super()._checked(own)

    def with_options(self, **options: Any) -> "External":
        return External(self._source, self._given() | options)

    def with_defaults(self, *layers: Mapping[str, Any]) -> "External":
        found = {name: value for layer in layers for name, value in layer.items()}
        return External(self._source, found | self._given())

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
