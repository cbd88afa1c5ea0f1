"""Short texts: where they come from, how they are embedded, and `TextClassifier`."""

import copy
import os
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from url_models.backbones.backbone import fingerprint
from url_models.backbones.embedder import Embedding
from url_models.backbones.sentences import SentenceEmbedder
from url_models.backbones.text_side import NameFeatures
from url_models.classifier import DEFAULT_TEXT_BACKBONE
from url_models.classifier.classifier import Classifier
from url_models.classifier.encoder import Embed, Encoder
from url_models.classifier.fit.examples import Examples
from url_models.classifier.fit.fitted import Fitted, Tuned
from url_models.classifier.fit.names import NamesLike
from url_models.classifier.fit.previews import Preview, Previews
from url_models.classifier.labels.corrections import Entry
from url_models.classifier.labels.csv import LABEL_HEADINGS, TEXT_HEADINGS, Table, decoded, read_table
from url_models.classifier.labels.spelling import clean, on_one_line
from url_models.classifier.outputs import saving
from url_models.classifier.source import Item, Source
from url_models.data.preprocessing import batched
from url_models.devices import DeviceLike
from url_models.errors import UserError
from url_models.limits import MOST_CHARACTERS
from url_models.methods.base import Method
from url_models.methods.learned_state import needs_state
from url_models.methods.parsing import MethodLike
from url_models.methods.task import Task
from url_models.methods.tuned.lora import Lora
from url_models.methods.tuned.low_rank import merge_stored, stored_adapters
from url_models.storage.formats import TextClassifierFile
from url_models.storage.keys import key_of, text_sketches
from url_models.storage.reader import PathLike, user_path

TextsLike = str | os.PathLike[str] | Iterable[str]
_TEXTS_AT_ONCE = 32
_PROBE_TOLERANCE = 0.01  # between unit rows, which another device's rounding passes


class TextSource(Source[str]):
    """A string is a text, and a `Path` a file of them."""

    noun = column = "text"

    def each(self, inputs: TextsLike) -> Iterator[str]:
        if isinstance(inputs, os.PathLike):
            yield from self._in_file(user_path(inputs))
            return
        if getattr(inputs, "ndim", 1) > 1 or hasattr(inputs, "columns"):  # a frame would yield its columns' names
            raise UserError("Give one column of texts, and not a whole table.")
        texts = [inputs] if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable) else inputs
        for place, text in enumerate(texts):
            yield from self.each(text) if isinstance(text, os.PathLike) else [_checked(text, f"Text {place}")]

    def path_of(self, item: Item) -> str:
        return os.fspath(item) if isinstance(item, os.PathLike) else ""

    def read(self, item: str) -> str:
        return on_one_line(item)

    def sample(self) -> str:
        return "a"

    def preview(self, item: str, content: str, number: int) -> Preview:
        key = key_of(np.frombuffer(content.encode(), np.uint8))
        return Preview(item or content, "", np.empty((0, 0, 3), np.uint8), 1.0, [key])

    def sketches(self, previews: Previews) -> Tensor:
        return text_sketches(previews.names)

    def table(self, path: Path) -> Table:
        return read_table(path, [TEXT_HEADINGS, LABEL_HEADINGS])

    def item_of(self, entry: Entry, table: Path) -> str:
        return _checked(entry.name, f"The text on line {entry.line} of {table}")

    def in_folder(self, path: Path) -> list[tuple[Hashable, str]]:
        raise UserError(f"{path} is not a file. Give a CSV with the columns text and label.")

    def _in_file(self, path: Path) -> list[str]:
        if not path.is_file():
            raise UserError(f"{path} is not a file. Give a CSV with a column headed text, or a text on each line.")
        if path.suffix.lower() in (".csv", ".tsv"):
            table = read_table(path, [TEXT_HEADINGS])
            lines = [(line, cells[table.item_column]) for line, cells in table.rows]
        else:
            lines = [(line, text) for line, text in enumerate(decoded(path).split("\n"), 1) if clean(text)]
        if not lines:
            raise UserError(f"{path} holds no texts.")
        return [_checked(text, f"The text on line {line} of {path}") for line, text in lines]


def _checked(text: object, owner: str) -> str:
    if not isinstance(text, str):
        raise UserError(f"{owner} is not a string, but {type(text).__name__}. Leave out any that are missing.")
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"{owner} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. Split it.")
    if not clean(text):
        raise UserError(f"{owner} is empty, so there is nothing to classify. Leave it out.")
    return str(text)


class _ByNumber(nn.Module):
    """Embeds the texts at some places in a list, so that `lora` can take pieces of them as it does of images."""

    def __init__(self, embedder: SentenceEmbedder, texts: list[str]) -> None:
        super().__init__()
        self.embedder, self.texts = embedder, texts

    def forward(self, numbers: Tensor) -> Tensor:
        return torch.cat(
            [self.embedder(self.texts[at] for at in part) for part in batched(numbers.tolist(), _TEXTS_AT_ONCE)]
        )


class TextEncoder(Encoder[str]):
    def __init__(self, backbone: PathLike, method: Method, device: DeviceLike) -> None:
        self.embedder = SentenceEmbedder(backbone, device)
        self.method, self.device, self.files = method, self.embedder.device, self.embedder.files
        if isinstance(method, Lora):
            method.require_layers(self.embedder)

    def source(self, skip_unreadable: bool = False) -> TextSource:
        return TextSource()

    def embed(self, contents: Iterable[str], amp: bool = False) -> list[Embedding]:
        return self.embedder.embed(contents, amp)

    def read_names(self, words: list[str]) -> NameFeatures:
        return self.embedder.read_names(words)

    @torch.inference_mode(False)
    def tune(self, contents: Iterable[str], examples: Examples) -> Tuned | None:
        if not isinstance(self.method, Lora):
            return None
        texts, tuned, (_, task) = list(contents), self.copy_to_tune(), examples.task()
        order = sorted(range(len(texts)), key=lambda row: -len(texts[row]))  # the first is the one that sizes a piece
        numbers, labels = torch.tensor(order, device=self.device), task.labels.clone()
        support = Task(numbers, labels[numbers], task.classes)
        self.method.adapt(network := _ByNumber(tuned, texts), support, lambda: numbers)
        tuned.adapters = network.adapters
        rows = torch.cat([tuned.embed(batch)[0].final for batch in batched(texts, _TEXTS_AT_ONCE)])
        return Tuned(tuned, self.method.head(Task(rows, labels, task.classes)))

    def copy_to_tune(self) -> SentenceEmbedder:
        return copy.deepcopy(self.embedder).eval().requires_grad_(False)

    def with_tuned(self, tuned: SentenceEmbedder, with_untuned: bool) -> Embed[str]:
        def embed(contents: Iterable[str], amp: bool) -> list[Embedding]:
            texts = list(contents)
            return tuned.embed(texts, amp) + (self.embed(texts, amp) if with_untuned else [])

        return embed

    def stored(self, fitted: Fitted | None, with_backbone: bool) -> dict[str, Any]:
        if with_backbone:
            raise UserError(
                "--with-backbone is only for images. To work offline, fit with a model's folder as --backbone."
            )
        return {
            "backbone": self.embedder.name,
            "fingerprint": fingerprint(self.embedder.network),
            "probe": self.embedder.probe(),
            "adapters": stored_adapters(self.embedder, fitted.tuned if fitted else None),
        }

    def pickled(self, fitted: Fitted | None) -> dict[str, Any]:
        return {"file": self.stored(fitted, False)}


class TextClassifier(Classifier[TextsLike, str]):
    """A classifier of short texts from a few examples of each class. It works as `FewShotClassifier` does.

    A verb's `inputs`, or `texts`, are one text, several, or the `pathlib.Path` of a file: a CSV with a column headed
    `text`, or else a text on each line. It needs the `text` extra.

    Args:
        backbone: A sentence-transformers model's name or folder.
        method: As in `fit_head`, or `"lora"`. The others that tune a backbone or are trained with one are for images.
        names: As in `FewShotClassifier`. The same model reads them.
        device: By default the best one present.
        batch_size: Texts embedded at once.
        amp: Embed in bfloat16.
        **options: The method's own.

    Examples:
        >>> import url_models as um
        >>> model = um.TextClassifier().fit(["I was charged twice", "My parcel is late"], ["billing", "delivery"])
        >>> model.predict("Where is my parcel?").tolist()
        ['delivery']
    """

    __module__ = "url_models"  # so that a pickle names no private module
    _SOURCE, _FILE = TextSource, TextClassifierFile

    def __init__(
        self,
        backbone: PathLike = DEFAULT_TEXT_BACKBONE,
        method: MethodLike = "auto",
        *,
        names: NamesLike = False,
        device: DeviceLike = None,
        batch_size: int = 32,
        amp: bool = False,
        **options: Any,
    ) -> None:
        chosen = self._configure(method, options, names, batch_size, amp)
        if (chosen.needs_images and not isinstance(chosen, Lora)) or chosen.needs_teachers or needs_state(chosen):
            raise UserError(f"{chosen.name} works only with backbones of images. Use another method, such as auto.")
        self._encoder = TextEncoder(backbone, chosen, device)

    @classmethod
    def load(
        cls,
        path: PathLike,
        backbone: PathLike | None = None,
        *,
        method: MethodLike | None = None,
        device: DeviceLike = None,
        amp: bool = False,
    ) -> Self:
        """Read the file that `save` wrote at `path`. Give a `backbone` that has moved, and a `method` of your own."""
        file = TextClassifierFile.read(path := user_path(path))
        return cls._loaded(file, path, method, amp, networks=backbone, device=device)

    @classmethod
    def _restored(
        cls, file: TextClassifierFile, path: Path, method: Method, **given: Any
    ) -> tuple[TextEncoder, Fitted | None]:
        encoder = TextEncoder(given.get("networks") or file.backbone, method, given.get("device"))
        if fingerprint(encoder.embedder.network) != file.fingerprint:
            raise UserError(f"{path} was fitted on other weights: the backbone's fingerprint differs. Fit it again.")
        found = encoder.embedder.probe()
        if file.probe is not None and (
            found.shape != file.probe.shape or torch.dist(found, file.probe) > _PROBE_TOLERANCE
        ):
            raise UserError(
                f"{path} was fitted with another pooling, prompt or tokenizer than {encoder.embedder.name} has now. "
                "Fit it again, or give the earlier revision's folder as the backbone."
            )
        with saving.rebuilding(file, method, path):
            tuned = None
            if file.adapters:
                merge_stored(tuned := encoder.copy_to_tune(), file.adapters)
            row = found[:1].to(encoder.device)
            return encoder, saving.restored_fit(file, method, encoder.device, lambda _: row, tuned)
