"""Named options, from Python, a method's text or a TOML file, checked against type annotations."""

import tomllib
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np
from pydantic import TypeAdapter, ValidationError

from url_models.errors import UserError, require_choice
from url_models.limits import MOST, MOST_OF_ANY_OTHER, require_within
from url_models.storage.reader import PathLike, user_path

ConfigLike = PathLike | Mapping[str, Any] | None
_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def checked(
    options: Any, annotations: Mapping[str, Any], owner: str, most: Mapping[str, int] = MOST, signed: bool = False
) -> dict[str, Any]:
    """The options as their annotated types. No number may be above its limit or, unless `signed`, negative."""
    for name in as_table(options, owner):
        require_choice(f"{owner} option", name, annotations)
    converted = {}
    for name, value in options.items():
        label, limit = f"{owner} option {name}", most.get(name, MOST_OF_ANY_OTHER)
        converted[name] = _converted(label, value, annotations[name], -limit if signed else 0, limit)
    return converted


def as_table(value: Any, owner: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise UserError(f"{owner} must be a table of settings, but is {value!r}.")
    return dict(value)


def _converted(name: str, value: Any, kind: Any, least: int, most: int) -> Any:
    if get_origin(kind) in (Union, UnionType):
        if value is None:
            return None
        kind = next(member for member in get_args(kind) if member is not NoneType)
    if get_origin(kind) is Literal:
        require_choice(name, value, get_args(kind))
        return value
    if kind not in _DESCRIPTIONS:
        raise UserError(f"The {name} is annotated {kind}. An option is an int, float, bool, str or Literal.")
    try:
        converted = _validator(kind)(value.item() if isinstance(value, np.generic) else value)
    except ValidationError as error:
        raise UserError(f"The {name} must be {_DESCRIPTIONS[kind]}, but is {value!r}.") from error
    if kind in (int, float):
        require_within(f"The {name}", converted, least, most)
    return kind(converted)


@cache
def _validator(kind: type) -> Callable[[Any], Any]:
    """Text, as a method's options come, is parsed. Any other value must be of the type already."""
    adapter: TypeAdapter[Any] = TypeAdapter(kind)
    return lambda value: adapter.validate_python(value, strict=not isinstance(value, str))


def config_files(config: ConfigLike) -> list[str]:
    return [] if config is None or isinstance(config, Mapping) else [str(user_path(config))]


def read_config(config: ConfigLike, domains: list[str]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """A TOML file's, or a dict's, top-level settings and those of each [domains.NAME] table."""
    if config is None or isinstance(config, Mapping):
        content = dict(config or {})
    else:
        try:
            content = tomllib.loads(user_path(config).read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise UserError(f"{config} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{config} is not valid TOML: {error}.") from error
    tables = as_table(content.pop("domains", {}), "domains")
    for name in tables:
        require_choice("domain in the config", name, domains)
    return content, {name: as_table(tables.get(name, {}), f"domains.{name}") for name in domains}
