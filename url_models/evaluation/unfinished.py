"""The domains that an interrupted `evaluate` has finished, kept beside its output until the whole is there."""

import hashlib
import inspect
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from url_models.backbones.backbone import Backbone, fingerprint, fingerprint_of
from url_models.backbones.checks import probe_image
from url_models.devices import rank
from url_models.errors import UserError, warn
from url_models.evaluation.results import Results, load_results
from url_models.methods.base import Method
from url_models.methods.external import External
from url_models.storage.reader import PathLike, with_checksum
from url_models.storage.writer import claim, is_stream, write_json


class Unfinished:
    """The file `NAME.unfinished.json` beside `NAME.json`: results so far, with a key to each domain's inputs."""

    def __init__(self, out: Path | None, inputs: Iterable[PathLike]) -> None:
        self.path: Path | None = None
        self.earlier: Results = {}
        if out is not None and not is_stream(out):
            self.path = claim(out.with_name(f"{out.stem[:200]}.unfinished.json"), "results", inputs)
            try:
                self.earlier = load_results(self.path) if self.path.exists() else {}
            except UserError:
                warn(f"{self.path} is damaged, so its domains are evaluated again.")

    def finished(self, domain: str, key: str) -> tuple[Any, Any] | None:
        """The domain's scores and task, if they came from the same inputs."""
        if self.earlier.get("keys", {}).get(domain) != key:
            return None
        return self.earlier["domains"][domain], self.earlier["tasks"][domain]

    def add(self, results: Results, domain: str, key: str) -> None:
        new = {"domains": results["domains"][domain], "tasks": results["tasks"][domain], "keys": key}
        self.earlier = results | {part: {**self.earlier.get(part, {}), domain: entry} for part, entry in new.items()}
        if self.path and rank() == 0:
            write_json(self.path, with_checksum(self.earlier))

    def remove(self) -> None:
        if self.path and rank() == 0:
            self.path.unlink(missing_ok=True)


def describe_backbone(backbone: Backbone) -> list[Any]:
    """Describe a backbone by its weights, layers and states, and what its preprocessing makes of a fixed image."""
    described: list[Any] = [fingerprint(backbone.network), str(backbone.network), backbone.origin]
    for name, stored in backbone.states.items():
        described.append((name, fingerprint_of(stored["weights"])))
    with suppress(Exception):  # a caller's transform may take only images of its own size
        described.append(backbone.preprocess([probe_image()]).float().numpy(force=True).tobytes())
    return described


def key_of(backbones: list[Any], methods: Mapping[str, Method], files: Iterable[str], *rest: Any) -> str:
    """A hash of what decides a domain's result. Files count by size and time, and a caller's head by its source."""
    stamps = []
    for file in files:
        with suppress(OSError):
            stamps.append((file, (found := os.stat(file)).st_size, found.st_mtime_ns))
    heads = {name: (repr(method), method.options, _source(method)) for name, method in methods.items()}
    return hashlib.sha256(repr([backbones, heads, stamps, rest]).encode()).hexdigest()[:16]


def _source(method: Method) -> str:
    source = method._source if isinstance(method, External) else type(method)
    with suppress(OSError, TypeError):
        return inspect.getsource(source)
    return str(getattr(source, "__qualname__", source))
