"""The numbers by which a stored classifier knows its examples again. Stored files depend on every detail here."""

import hashlib
import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_REPLY_MARKS = re.compile(r"^(\s*(re|fwd?|aw|wg|sv|rv|tr)\s*:)+")


def key_of(values: np.ndarray) -> int:
    """Return a number that only a true copy shares."""
    digest = hashlib.sha256(repr(values.shape).encode() + values.tobytes()).digest()
    return int.from_bytes(digest[:8], signed=True)


def image_keys(pixels: np.ndarray, thumbnail: np.ndarray) -> list[int]:
    """Return an image's key, and the one that it has if it came from a classifier of format 4.

    That format kept only thumbnails, so no upgrade can give its examples the key of their pixels.
    """
    return [key_of(pixels), key_of(thumbnail)]


def sketches_of(thumbnails: Tensor) -> Tensor:
    """Return 64 random projections of each image's coarse layout: enough to compare images, and too few to show one."""
    coarse = functional.avg_pool2d(thumbnails.permute(0, 3, 1, 2).float(), 4)
    layouts = functional.normalize((coarse - coarse.mean((2, 3), keepdim=True)).flatten(1), eps=1)
    directions = np.random.RandomState(0).normal(size=(layouts.shape[1], 64))
    return layouts @ torch.from_numpy(directions).float()


def text_sketches(texts: Sequence[str]) -> Tensor:
    """Return 64 random projections of each text's words and pairs of words, without any "Re:" or "Fwd:" in front."""
    sketches = np.zeros((len(texts), 64), np.float32)
    for row, text in enumerate(texts):
        words = re.findall(r"\w+", _REPLY_MARKS.sub("", text.casefold())) or [text]
        terms = (term.encode(errors="replace") for term in [*words, *map(" ".join, pairwise(words))])
        hashes = np.frombuffer(b"".join(hashlib.sha256(term).digest()[:8] for term in terms), np.uint8)
        sketches[row] = (np.unpackbits(hashes).reshape(-1, 64) - 0.5).sum(0)
    return functional.normalize(torch.from_numpy(sketches))
