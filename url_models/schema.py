"""What a stored file must hold, stated as an example of its shape.

A schema is one of:
- a type, or a union of types;
- a function that says whether a value will do;
- `[schema]`, for a list or tuple of such values;
- `{"key": schema, "key?": schema}`, for a dict. A key marked `?` may be absent, and others may be there too;
- `{str: schema}`, for a dict from any names to such values.
"""

import math
from collections.abc import Callable, Iterator
from types import UnionType
from typing import Any


def faults(value: Any, schema: Any, place: str = "") -> Iterator[str]:
    """A phrase for each part of the value that does not fit."""
    if isinstance(schema, dict) and isinstance(value, dict):
        for key, inner in schema.items():
            if key is str:
                for name, each in value.items():
                    yield from faults(name, str, place)
                    yield from faults(each, inner, f"{place}.{name}")
            elif (name := key.removesuffix("?")) in value:
                yield from faults(value[name], inner, f"{place}.{name}")
            elif name == key:
                yield f"{place}.{name} is missing"[1:]
    elif isinstance(schema, list) and isinstance(value, list | tuple):
        for number, each in enumerate(value):
            yield from faults(each, schema[0], f"{place}[{number}]")
    elif not _fits(value, schema):
        yield f"{place[1:] or 'its content'} is not valid"


def _fits(value: Any, schema: Any) -> bool:
    return isinstance(value, schema) if isinstance(schema, type | UnionType) else callable(schema) and schema(value)


def number(least: float = -math.inf, most: float = math.inf, kind: Any = int | float) -> Callable[[Any], bool]:
    """A finite one in this range."""
    return lambda value: isinstance(value, kind) and least <= value <= most and abs(value) < 1e300


def whole(least: int = 0, most: int = 2**63) -> Callable[[Any], bool]:
    return number(least, most, int)


def one_of(choices: Any) -> Callable[[Any], bool]:
    return lambda value: value in list(choices)


def or_none(schema: Any) -> Callable[[Any], bool]:
    return lambda value: value is None or _fits(value, schema)
