"""A timm or Hugging Face model as tensors that a classifier's file can hold, so that it loads offline."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from url_models.backbones.backbone import Backbone
from url_models.backbones.pretrained import load_pretrained


def packed(backbone: Backbone) -> dict[str, Any]:
    """A timm model's weights, or the bytes of a Hugging Face model's own files."""
    name = backbone.origin["pretrained"]
    if name.startswith("timm/"):
        return dict(backbone.network.state_dict())
    if backbone.packed_files:
        return backbone.packed_files
    from transformers.utils import cached_file

    folder = Path(cached_file(name, "config.json", local_files_only=True)).parent
    weights = list(folder.glob("*.safetensors")) or list(folder.glob("pytorch_model*.bin"))
    files = sorted([*folder.glob("*config.json"), *folder.glob("*.index.json"), *weights])
    return {file.name: torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8) for file in files}


def unpacked(name: str, content: dict[str, Any], plain_pooling: bool, image_size: int | None) -> Backbone:
    if name.startswith("timm/"):
        backbone = load_pretrained(name, plain_pooling, content, image_size)
        backbone.was_packed = True
        return backbone
    with tempfile.TemporaryDirectory() as folder:
        for file, data in content.items():
            Path(folder, Path(file).name).write_bytes(data.numpy().tobytes())
        backbone = load_pretrained(folder, plain_pooling, image_size=image_size)
    backbone.origin["pretrained"], backbone.files = name, []
    backbone.was_packed, backbone.packed_files = True, content
    return backbone
