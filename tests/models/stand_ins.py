"""Models of text that need no download."""

import re
import sys
import zlib
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from url_models.backbones.text_side import NameFeatures


def random_vector(word, width):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(word.encode())).randn(width)).float()


class BagOfWords(nn.Module):
    """As much of a SentenceTransformer as is used."""

    max_seq_length, prompts, default_prompt_name = 40, {}, None

    def __init__(self, name, device, **options):
        super().__init__()
        self.register_buffer("scale", torch.tensor(float(len(name)), device=device))

    def tokenizer(self, text, **options):
        return {"offset_mapping": [word.span() for word in re.finditer(r"\w+", text)]}

    def encode(self, texts, **options):
        words = [re.findall(r"\w+", text.lower())[: self.max_seq_length] or [text] for text in texts]
        return torch.stack([sum(random_vector(word, 256) for word in own) for own in words]).to(self.scale.device)


def use_bag_of_words(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=BagOfWords))


def use_text_side(monkeypatch, pictures):
    """Give any backbone a text side, which reads a name as its picture, if it has one. Return the names read."""
    read = []

    def read_names(backbone, names):
        read.extend(names)
        width = backbone.width()
        rows = [
            backbone.embed([pictures[name]])[0].cpu() if name in pictures else random_vector(name, width)
            for name in names
        ]
        return NameFeatures(100 * functional.normalize(torch.stack(rows)), None)

    monkeypatch.setattr("url_models.classifier.images.read_names", read_names)
    monkeypatch.setattr("url_models.classifier.images.require_text_side", lambda backbone: None)
    return read
