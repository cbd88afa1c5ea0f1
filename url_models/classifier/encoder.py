"""From what a source has read to the rows that a method takes, a batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from url_models.backbones.checks import require_finite
from url_models.backbones.embedder import Embedding
from url_models.backbones.text_side import NameFeatures
from url_models.classifier.fit.examples import MOST_CROPPED, Examples
from url_models.classifier.fit.fitted import Fitted, Tuned
from url_models.classifier.fit.previews import Preview, Previews
from url_models.classifier.labels.targets import Targets
from url_models.classifier.source import Content, Item, Source
from url_models.methods.base import Method
from url_models.methods.fitting import combined, rows_for, task_for
from url_models.progress import progress

Embed = Callable[[Iterable[Content], bool], list[Embedding]]  # as `Encoder.embed`


class Batching(NamedTuple):
    size: int
    amp: bool  # embed in bfloat16


class Encoder(ABC, Generic[Content]):
    """One kind of example's networks, ready for one method."""

    method: Method  # with any learned state that the networks hold for it
    device: torch.device
    files: list[str]  # that the networks came from

    @abstractmethod
    def source(self, skip_unreadable: bool = False) -> Source[Content]: ...

    @abstractmethod
    def embed(self, contents: Iterable[Content], amp: bool = False) -> list[Embedding]:
        """Embed one batch with each network."""

    @abstractmethod
    def read_names(self, words: list[str]) -> NameFeatures: ...

    @abstractmethod
    def stored(self, fitted: Fitted | None, with_backbone: bool) -> dict[str, Any]:
        """Return its entries in a classifier's file."""

    @abstractmethod
    def pickled(self, fitted: Fitted | None) -> dict[str, Any]:
        """Return its entries in a pickle, with those of `stored` under "file"."""

    def crops_of(self, content: Content) -> list[Content]:
        """Return parts of an example that show how its class varies."""
        return []

    @abstractmethod
    def tune(self, contents: Iterable[Content], examples: Examples) -> Tuned | None:
        """Adapt a copy of the network to the examples, if the method does that."""

    @abstractmethod
    def with_tuned(self, tuned: Any, with_untuned: bool) -> Embed[Content]:
        """Return what embeds a batch with the network from `tune`, and then with the untuned one if that is wanted."""

    def examples(
        self,
        items: Sequence[Item],
        labels: np.ndarray,
        targets: Targets,
        batching: Batching,
        with_crops: bool = False,
        first: int = 0,
    ) -> tuple[Examples, list[list[int]]]:
        """Read each item once, for its rows and its preview. Those with no name are numbered from `first`.

        Also return the keys under which a classifier may hold each already.
        """
        source, previews = self.source(), list[Preview]()

        def contents() -> Iterator[Content]:
            for item in progress(
                items or [source.sample()], "embedding", unit=source.noun
            ):  # a sample gives the widths
                content = source.read(item)
                previews.append(source.preview(item, content, first + len(previews)))
                yield from [content, *(self.crops_of(content) if with_crops and len(items) <= MOST_CROPPED else ())]

        found = self._joined(contents(), batching)
        each, crops = len(found[0].final) // len(previews), None
        if each > 1:
            finals = [embedding.final.unflatten(0, (-1, each))[:, 1:].flatten(0, 1).clone() for embedding in found]
            crops = combined(finals, self.method.teachers).unflatten(0, (-1, each - 1))
        layout = task_for(
            self.method, [embedding.rows(slice(None, None, each)) for embedding in found], torch.empty(0), 0
        )
        shown, keys = Previews.of(previews), torch.tensor([preview.keys[0] for preview in previews], device="cpu")
        parts = layout.features.contiguous(), keys, source.sketches(shown), shown, layout.widths, layout.views
        examples = Examples(targets, labels, *parts, crops=crops)
        return (examples, [preview.keys for preview in previews]) if items else (examples.chosen([]), [])

    def rows(self, items: Sequence[Item], batching: Batching) -> Tensor:
        source = self.source()
        return rows_for(
            self.method, self._joined(map(source.read, progress(items, "embedding", unit=source.noun)), batching)
        )

    def query_rows(
        self, fitted: Fitted, contents: Iterator[Content], batching: Batching, with_familiarity: bool
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield each batch's rows for the scorer, and any for the familiarity.

        A tuned network flatters its own examples, so familiarity comes from the untuned one.
        """
        if fitted.tuned is not None:
            for tuned, *untuned in self._batches(self.with_tuned(fitted.tuned, with_familiarity), contents, batching):
                yield tuned.final, untuned[0].final if untuned else None
            return
        for rows in map(fitted.rows, self._batches(self.embed, contents, batching)):
            yield rows, rows if with_familiarity else None

    def _batches(
        self, embed: Embed[Content], contents: Iterator[Content], batching: Batching
    ) -> Iterator[list[Embedding]]:
        """A batch is read as it is embedded, so each image is shrunk before the next is read."""
        for first in contents:
            embeddings = embed(chain([first], islice(contents, batching.size - 1)), batching.amp)
            for features in (part for embedding in embeddings for part in (embedding.final, *embedding.views)):
                require_finite(features, f"The {self.source().noun}s' features")
            yield embeddings

    def _joined(self, contents: Iterator[Content], batching: Batching) -> list[Embedding]:
        return [Embedding.joined(parts) for parts in zip(*self._batches(self.embed, contents, batching), strict=True)]
