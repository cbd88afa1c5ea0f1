"""The domains that an interrupted `evaluate` has finished, kept beside its output until the whole is there."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from url_models.backbones.backbone import Backbone, fingerprint, fingerprint_of
from url_models.backbones.checks import probe_image
from url_models.data.checksums import image_checksums
from url_models.data.preprocessing import Preprocessing
from url_models.devices import rank
from url_models.errors import UserError, warn
from url_models.evaluation.planning import Plan
from url_models.evaluation.results import Results, load_results
from url_models.methods.registry import is_built_in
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
        if not key or self.earlier.get("keys", {}).get(domain) != key:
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


def describe_backbone(backbone: Backbone) -> list[Any] | None:
    """Describe all that decides a backbone's features, or return None if some of that is the caller's own code."""
    preprocess = backbone.preprocess
    is_ours = isinstance(preprocess, Preprocessing) or "pretrained" in backbone.origin
    if not is_ours or not {"architecture", "pretrained"} & backbone.origin.keys():
        return None
    states = [(name, stored["options"], fingerprint_of(stored["weights"])) for name, stored in backbone.states.items()]
    probe = preprocess([probe_image()]).float().numpy(force=True).tobytes()
    return [fingerprint(backbone.network), str(backbone.network), backbone.origin, states, probe]


def reuse_key(backbones: list[Any], plan: Plan, *rest: Any) -> str:
    """Hash what decides a domain's result. A caller's own code can change unseen, so with any the key is empty."""
    is_from_files = hasattr(plan.domain.read, "checksums")
    if None in backbones or not is_from_files or not all(map(is_built_in, plan.methods.values())):
        return ""
    used = np.unique(np.concatenate([part for episode in plan.episodes for part in (episode.support, episode.query)]))
    methods = {name: (repr(method), method.options) for name, method in plan.methods.items()}
    states = [fingerprint(method.state) for method in plan.methods.values() if method.state is not None]
    pixels = image_checksums(plan.domain, used).tobytes()
    return hashlib.sha256(repr([backbones, methods, states, pixels, rest]).encode()).hexdigest()[:16]
