"""A network together with its preprocessing and its history."""

import copy
import hashlib
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from url_models.data.domain import Domain
from url_models.data.images import ImageLike, read_image
from url_models.data.preprocessing import Preprocess, batched, prefetched
from url_models.devices import in_bfloat16
from url_models.errors import UserError
from url_models.progress import progress
from url_models.storage.reader import PathLike


class Backbone(nn.Module):
    """A network with its preprocessing and its history. It maps a preprocessed (n, 3, h, w) batch to (n, d).

    Args:
        network: The module.
        preprocess: Makes its batch from (h, w, 3) uint8 arrays.
        trained_on: Each training domain's class names, where they are known.
        classifiers: Each training domain's classifier.
        origin: How to build the network again. Empty for your own.
        files: Those that it was read from.
        states: What each method learned in `train`, by the method's name.
        companions: The other teachers, if that was on several.

    Examples:
        >>> import url_models as um
        >>> backbone = um.load_backbone("runs/alpha")
        >>> backbone.width(), list(backbone.trained_on)
        (128, ['alpha'])
    """

    # Where it was read from within a classifier's file: True, and a Hugging Face model's own files.
    was_packed: bool = False
    packed_files: dict[str, Tensor] | None = None

    def __init__(
        self,
        network: nn.Module,
        preprocess: Preprocess,
        *,
        trained_on: Mapping[str, Sequence[str]] | None = None,
        classifiers: Mapping[str, nn.Module] | None = None,
        origin: Mapping[str, Any] | None = None,
        files: Iterable[PathLike] = (),
        states: Mapping[str, Any] | None = None,
        companions: Iterable["Backbone"] = (),
    ) -> None:
        super().__init__()
        self.network = network
        self.preprocess = preprocess
        self.trained_on = dict(trained_on or {})
        self.classifiers = dict(classifiers or {})
        self.origin = dict(origin or {})
        self.files = [os.path.abspath(file) for file in files]
        self.states, self.companions = dict(states or {}), list(companions)

    def history(self) -> dict[str, Any]:
        """The constructor's keywords."""
        return {
            name: vars(self)[name] for name in ("trained_on", "classifiers", "origin", "files", "states", "companions")
        }

    def copy(self, replacements: Mapping[int, Any] | None = None) -> "Backbone":
        """Return a copy with its own network and the same history.

        `replacements` are for parts of it, by their `id`.
        """
        shared = {id(part): part for part in self.history().values()}
        return copy.deepcopy(self, shared | dict(replacements or {}))

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), torch.empty(0)).device

    def forward(self, batch: Tensor) -> Tensor:
        features = self.network(batch.to(next(self.parameters(), batch).dtype))
        if not isinstance(features, Tensor) or features.ndim < 2:
            raise UserError(f"A backbone must return an (n, d) tensor, but returned {type(features).__name__}.")
        return features.flatten(1)

    def embed(self, images: Iterable[ImageLike], bit_depth: int | None = None) -> Tensor:
        """Features of one batch of images, in eval mode. `bit_depth` says how many bits of 16-bit files are in use."""
        return self._embed(self.preprocess(read_image(image, bit_depth) for image in images))

    def embed_domain(
        self, domain: Domain, numbers: np.ndarray, batch_size: int = 64, quiet: bool = False, amp: bool = False
    ) -> Tensor:
        """Features of a domain's images, a batch at a time. With `amp`, the network runs in bfloat16."""
        batches = prefetched(lambda job: self.preprocess(domain.read(job)), batched(numbers, batch_size), self.device)
        total = -(-len(numbers) // batch_size)
        shown = batches if quiet else progress(batches, f"embedding {domain.name}", total=total)
        return torch.cat([self._embed(batch, amp) for batch in shown])

    def _embed(self, batch: Tensor, amp: bool = False) -> Tensor:
        with torch.no_grad(), eval_mode(self), in_bfloat16(self.device, amp):
            # A copy, since a class token is a view that would keep all its neighbours alive.
            return self(batch.to(self.device)).to(torch.float32, copy=True)  # type: ignore[no-any-return]

    def width(self) -> int:
        """Return the width of its features."""
        return self.embed([np.zeros((64, 64, 3), np.uint8)]).shape[1]


_borrowers: Counter[nn.Module] = Counter()
_modes: dict[nn.Module, bool] = {}
_lock = threading.Lock()


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    """Eval mode. Each submodule gets back the mode that it had when the last thread that uses it is done."""
    modules = list(network.modules())
    with _lock:
        _borrowers.update(modules)
        for module in modules:
            _modes.setdefault(module, module.training)
        network.eval()
    try:
        yield
    finally:
        with _lock:
            _borrowers.subtract(modules)
            for module in modules:
                if not _borrowers[module]:
                    module.training = _modes.pop(module)
                    del _borrowers[module]


def fingerprint(network: nn.Module) -> str:
    """A hash of the weights' shapes and values. Their names are left out, as libraries rename them."""
    return fingerprint_of(network.state_dict())


def fingerprint_of(weights: Mapping[str, Any]) -> str:
    digests = sorted(
        hashlib.sha256(repr(tuple(tensor.shape)).encode() + tensor.double().numpy(force=True).tobytes()).digest()
        for tensor in weights.values()
        if isinstance(tensor, Tensor)
    )
    return hashlib.sha256(b"".join(digests)).hexdigest()
