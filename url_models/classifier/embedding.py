"""From a classifier's images or texts to their features, a batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from url_models.backbones.checks import require_finite
from url_models.backbones.embedder import Embedding
from url_models.classifier.crops import CROPS, crops_of
from url_models.classifier.duplicates import sketches_of
from url_models.classifier.examples import Examples
from url_models.classifier.previews import Preview, Previews
from url_models.classifier.sources import Source
from url_models.methods.fitting import combined
from url_models.progress import progress


class Embedded(NamedTuple):
    """Items that may become examples."""

    embeddings: list[Embedding]  # for each backbone
    crops: list[Tensor]  # for each backbone, the final features of every item's crops in turn. Or empty
    keys: Tensor  # (items, aliases): all that each may be held under, with today's first
    previews: Previews

    def as_examples(self, rows: Tensor, labels: np.ndarray, teachers: str) -> Examples:
        """`rows` are the embeddings as a method takes them."""
        crops = combined(self.crops, teachers).unflatten(0, (-1, CROPS)) if self.crops else None
        sketches = sketches_of(self.previews.thumbnails)
        return Examples(rows.contiguous(), labels, self.keys[:, 0].clone(), sketches, self.previews, crops)


@dataclass(frozen=True)
class Batcher:
    embedder: Any  # an `Embedder` or a `SentenceEmbedder`
    source: Source
    batch_size: int
    amp: bool

    def batches(self, contents: Iterator[Any]) -> Iterator[list[Embedding]]:
        """Embed what the source has read. Each image is shrunk before the next is read."""
        for first in contents:
            embeddings = self.embedder.embed(chain([first], islice(contents, self.batch_size - 1)), self.amp)
            for features in (part for embedding in embeddings for part in (embedding.final, *embedding.views)):
                require_finite(features, f"The {self.source.noun}s' features")
            yield embeddings

    def embeddings(self, items: Sequence[Any]) -> list[Embedding]:
        return _joined(self.batches(map(self.source.read, self._shown(items))))

    def with_previews(self, items: Sequence[Any], with_crops: bool = False, first: int = 0) -> Embedded:
        """Read each item once, for its features, keys and preview. Those with no name are numbered from `first`."""
        previews, each = list[Preview](), 1 + CROPS * with_crops

        def contents() -> Iterator[Any]:
            for item in self._shown(items):
                content = self.source.read(item)
                previews.append(self.source.preview(item, content, first + len(previews)))
                yield from [content, *(crops_of(content) if with_crops else ())]

        found = _joined(self.batches(contents()))
        crops = [embedding.final.unflatten(0, (-1, each))[:, 1:].flatten(0, 1) for embedding in found if with_crops]
        wholes = [embedding.rows(slice(None, None, each)) for embedding in found]
        keys = torch.tensor([preview.keys for preview in previews], device="cpu")
        return Embedded(wholes, [part.clone() for part in crops], keys, Previews.of(previews))

    def _shown(self, items: Sequence[Any]) -> Any:
        return progress(items, "embedding", unit=self.source.noun)


def _joined(batches: Iterable[list[Embedding]]) -> list[Embedding]:
    return [Embedding.joined(parts) for parts in zip(*batches, strict=True)]
