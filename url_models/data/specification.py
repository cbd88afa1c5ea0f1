"""Meta-Dataset's dataset_spec.json, of all three kinds."""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from url_models.data.domain import Domain, ImageClass, Pixels
from url_models.errors import UserError
from url_models.storage.reader import read_json

SPECIFICATION = "dataset_spec.json"
_SPLITS = {"TRAIN": "train", "VALID": "val", "TEST": "test"}  # class ids run through them in this order


def read_specification(path: Path) -> Domain:
    """The classes that a specification declares, in the order of their ids. The domain has no pixels."""

    def read(numbers: Iterable[int]) -> Iterator[Pixels]:
        raise UserError(f"{path} describes records. Convert them with `url-models prepare` to read their images.")

    spec = read_json(path)
    try:
        if spec["__class__"] == "HierarchicalDatasetSpecification":
            classes, hierarchy = _hierarchical(spec)
            return Domain(spec["name"], classes, read, hierarchy)
        layout = {"DatasetSpecification": _flat, "BiLevelDatasetSpecification": _bilevel}[spec["__class__"]]
        classes = [
            ImageClass(str(spec["class_names"][str(number)]), split, int(spec["images_per_class"][str(number)]), group)
            for number, (split, group) in enumerate(layout(spec))
        ]
        return Domain(spec["name"], classes, read)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a Meta-Dataset specification: missing or unexpected entry {error}.") from error


def _each_split(counts: dict[str, int]) -> list[str]:
    return [split for key, split in _SPLITS.items() for _ in range(counts[key])]


def _flat(spec: dict[str, Any]) -> list[tuple[str, str | None]]:
    return [(split, None) for split in _each_split(spec["classes_per_split"])]


def _bilevel(spec: dict[str, Any]) -> list[tuple[str, str | None]]:
    return [
        (split, spec["superclass_names"][str(number)])
        for number, split in enumerate(_each_split(spec["superclasses_per_split"]))
        for _ in range(spec["classes_per_superclass"][str(number)])
    ]


def _hierarchical(spec: dict[str, Any]) -> tuple[list[ImageClass], list[list[str]]]:
    leaves, hierarchy = {}, []
    for key, split in _SPLITS.items():
        children = {node["wn_id"]: node["children_ids"] for node in spec["split_subgraphs"][key]}
        hierarchy += _spans(children)
        for name in (name for name, below in children.items() if not below):
            leaves[name] = ImageClass(name, split, int(spec["images_per_class"][key][name]))
    return [leaves[spec["class_names"][str(number)]] for number in range(len(leaves))], hierarchy


def _spans(children: dict[str, list[str]]) -> list[list[str]]:
    """The leaves under each inner node. WordNet is not a tree, so a leaf may be reached twice."""

    @cache
    def span(node: str) -> frozenset[str]:
        return frozenset().union(*map(span, children[node])) if children[node] else frozenset([node])

    return [sorted(span(node)) for node in sorted(children) if children[node]]
