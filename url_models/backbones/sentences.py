"""A sentence-transformers model as an embedder of texts."""

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones.embedder import Embedding
from url_models.backbones.hub import offline_if_unreachable
from url_models.backbones.text_side import NameFeatures
from url_models.devices import DeviceLike, choose_device, in_bfloat16
from url_models.errors import UserError, first_line, is_out_of_memory
from url_models.storage.reader import PathLike, user_path

_SCALE = 20.0  # of the cosines, in the loss that these models are trained with
_SPARE_TOKENS = 16  # in each piece of a long text, for special tokens and a word that is cut in two
_PROBES = ["Where is my Café's parcel, No. 12?", "A long text that goes on. " * 100]
_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class SentenceEmbedder(nn.Module):
    def __init__(self, source: PathLike, device: DeviceLike) -> None:
        super().__init__()
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError as error:
            raise UserError("Classifying texts needs an extra. In the checkout: pip install '.[text]'") from error
        folder = user_path(source)
        self.name = str(folder.resolve()) if folder.is_dir() else os.fspath(source)
        self.files = [str(file) for file in Path(self.name).rglob("*")]
        self.device = choose_device(device)
        try:
            with torch.random.fork_rng([]), offline_if_unreachable(self.name):
                self.network = SentenceTransformer(
                    self.name, device=str(self.device), trust_remote_code=False, model_kwargs={"use_kernels": False}
                ).float()
            self.embed(["a"])
        except Exception as error:  # a model of another kind, or a damaged file, can raise nearly anything
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"{source} did not load as a model of texts: {first_line(error)}. Check the name and the connection."
            ) from error

    def embed(self, texts: Iterable[str], amp: bool = False) -> list[Embedding]:
        """Embed one batch. A text that is longer than the model reads gets the mean of its pieces, by their lengths."""
        with in_bfloat16(self.device, amp):
            return [Embedding(self._by_pieces(texts, self._encoded))]

    def forward(self, texts: Iterable[str]) -> Tensor:
        """Embed one batch with a gradient, which the library's own `encode` doesn't give."""
        return self._by_pieces(texts, self._with_gradient)

    def _by_pieces(self, texts: Iterable[str], encode: Callable[[list[str]], Tensor]) -> Tensor:
        pieces = [self._pieces(self._legible(text)) for text in texts]
        rows = functional.normalize(encode([piece for own in pieces for piece in own]).float())
        parts = zip(rows.split(list(map(len, pieces))), pieces, strict=True)
        sums = [(part.new_tensor(list(map(len, own)))[:, None] * part).sum(0) for part, own in parts]
        return functional.normalize(torch.stack(sums))

    def read_names(self, names: Sequence[str]) -> NameFeatures:
        return NameFeatures(_SCALE * self.embed(names)[0].final, None)

    def probe(self) -> Tensor:
        """Return the features of fixed texts, which a change of pooling, prompt, tokenizer or length would move."""
        return self.embed(_PROBES)[0].final.cpu()

    def _legible(self, text: str) -> str:
        """Refuse a text none of whose words the tokenizer knows. All such texts would get the same features."""
        unknown = getattr(self.network.tokenizer, "unk_token_id", None)
        if unknown is not None and not text.isascii():
            tokens = self._tokens(text)
            pairs = zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)
            known = "".join(text[start:end] for number, (start, end) in pairs if number != unknown)
            if unknown in tokens["input_ids"] and any(map(str.isalpha, text)) and not any(map(str.isalpha, known)):
                raise UserError(
                    f"{self.name} knows no word of the text {text[:40]!r}. Fit with a multilingual model as the "
                    f"backbone, such as {_MULTILINGUAL}."
                )
        return text

    def _tokens(self, text: str) -> Any:
        return self.network.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)

    def _encoded(self, texts: list[str]) -> Tensor:
        return self.network.encode(texts, convert_to_tensor=True, show_progress_bar=False)  # type: ignore[no-any-return]

    def _with_gradient(self, texts: list[str]) -> Tensor:
        from sentence_transformers.util import batch_to_device

        tokenize = getattr(self.network, "preprocess", None) or self.network.tokenize  # its name in older versions
        tokens = batch_to_device(tokenize([self._prompt + text for text in texts]), self.device)
        return self.network(tokens)["sentence_embedding"]  # type: ignore[no-any-return]

    @property
    def _prompt(self) -> str:
        """What leads every piece."""
        return self.network.prompts.get(self.network.default_prompt_name) or ""

    def _pieces(self, text: str) -> list[str]:
        taken = len(self._tokens(self._prompt)["offset_mapping"]) if self._prompt else 0
        most = max(2, self.network.max_seq_length - taken)
        if len(text.encode()) < most - _SPARE_TOKENS:  # no token is shorter than a byte
            return [text]
        tokens, step = self._tokens(text), max(most - _SPARE_TOKENS, most // 2)
        cuts = [0, *(start for start, _ in tokens["offset_mapping"][step::step]), len(text)]
        return [text[start:end] for start, end in pairwise(cuts)]
