"""A run resumes only on the images that it has seen so far. Others may change, as an unreadable one must."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from url_models.data.checksums import image_checksums
from url_models.data.domain import Domain, ImageRanges
from url_models.data.store import StoreReader
from url_models.errors import UserError
from url_models.progress import progress
from url_models.training.batches import Steps


class DataCheck:
    def __init__(self, domains: Sequence[Domain], steps: Steps) -> None:
        self.domains, self.steps = domains, steps
        self.checksums = {domain.name: _checksums(domain) for domain in domains}

    def require_same(self, stored: Mapping[str, Tensor], done: int, run: Path) -> None:
        """Refuse if the first `done` steps or validation used an image that has changed. Older runs stored none."""
        for domain in self.domains:
            now, before = self.checksums[domain.name], stored.get(domain.name)
            if before is not None and not torch.equal(now, before) and self._was_used(domain, now, before, done):
                raise UserError(
                    f"{run} holds a run on other pixels: images of {domain.name} that it has used have changed. "
                    "Put them back to resume it, or give another --out."
                )

    def _was_used(self, domain: Domain, now: Tensor, before: Tensor, done: int) -> bool:
        if isinstance(domain.read, StoreReader) or now.shape != before.shape:
            return True
        training = sum(domain.classes[number].size for number in domain.class_numbers("train"))
        places = (now != before).nonzero()[:, 0].numpy()
        if places.max() >= training:  # a validation image
            return True
        changed = ImageRanges(domain, domain.class_numbers("train")).locate(places)[0]
        draws = (self.steps.draw(step, task) for step in range(done) for task in range(self.steps.count))
        return any(draw.source.domain is domain and np.isin(draw.numbers, changed).any() for draw in draws)


def _checksums(domain: Domain) -> Tensor:
    """Return one for each training and then validation image or, as a store's can't be replaced, for each class."""
    parts = [np.empty(0, np.uint32)]
    for number in progress([*domain.class_numbers("train"), *domain.class_numbers("val")], f"checking {domain.name}"):
        found = image_checksums(domain, np.arange(*domain.starts[number : number + 2]))
        parts.append(
            np.array([zlib.crc32(found.tobytes())], np.uint32) if isinstance(domain.read, StoreReader) else found
        )
    return torch.from_numpy(np.concatenate(parts).view(np.int32))
