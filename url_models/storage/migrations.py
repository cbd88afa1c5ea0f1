"""Upgrades of a stored file's content, one format at a time. tests/stored/ has a file of each format.

A format that only added fields with defaults needs no step.
"""

from typing import Any

import torch
from torch.nn import functional

from url_models.storage.keys import key_of, sketches_of

Content = dict[str, Any]


def upgraded(kind: str, content: Content) -> Content:
    """Return the content in the newest layout. Its `format` stays the one that it was written in."""
    for (step_kind, format_), step in _STEPS.items():
        if step_kind == kind and content["format"] <= format_:
            content = step(content)
    return content


def _checkpoint_1(content: Content) -> Content:
    """Format 1 calls a run's method its `objective`."""
    settings = content.get("settings", {})
    return content | {"settings": {"method": settings.get("objective"), **settings}}


def _classifier_1(content: Content) -> Content:
    """Format 1 pooled a Hugging Face model that has no pooled output by its first token or its mean map."""
    return {"plain_pooling": True} | content


def _classifier_3(content: Content) -> Content:
    """Up to format 3, images always went through the backbone's own preprocessing."""
    return content | {"resize": "backbone"}


def _classifier_4(content: Content) -> Content:
    """Format 4 is flat, and keeps each backbone's features of the support set apart."""
    return content | {
        "backbones": [content, *content.get("other_backbones", [])],
        "images": content,
        "fitted": fitted_from_flat(content, content["method"]["teachers"]),
        "previews": _with_paths(content.get("support") or {}),
    }


def _with_paths(previews: Content) -> Content:
    """Previews once had no absolute paths beside their names."""
    return previews and {"paths": previews.get("names")} | previews


def _private_1(content: Content) -> Content:
    return content | {"previews": _with_paths(content["previews"])}


def _feature_classifier_1(content: Content) -> Content:
    return content | {"fitted": content}


def fitted_from_flat(content: Content, teachers: str) -> Content:
    """Return the fields of a file's `fitted` from the top level of a classifier of format 4."""
    if not (support := content.get("support")):
        return content
    finals, views = support["features"], support["views"]
    if len(finals) > 1:
        units = [functional.normalize(rows) for rows in finals]
        finals = [torch.stack(units).sum(0)] if teachers == "sum" else units
    task = {
        "features": torch.cat([*finals, *views], 1),
        "labels": support["labels"],
        "classes": len(content["classes"]),
        "widths": [rows.shape[1] for rows in support["features"]],
        "views": [rows.shape[1] for rows in views],
        "unlabelled": support["pile"],
    }
    keys = torch.tensor([key_of(thumbnail) for thumbnail in support["thumbnails"].numpy()])
    return content | {
        "support": task,
        "keys": keys,
        "sketches": sketches_of(support["thumbnails"]),
    }


_STEPS = {  # by the kind of file, and the format that the step starts from
    ("checkpoint", 1): _checkpoint_1,
    ("classifier", 1): _classifier_1,
    ("classifier", 3): _classifier_3,
    ("classifier", 4): _classifier_4,
    ("feature classifier", 1): _feature_classifier_1,
    ("private", 1): _private_1,
}
