"""What fails late costs only what was not yet finished."""

import io
import json
import os
import sys
from pathlib import Path

import pytest
import torch

import url_models as um
from tests.models.helpers import SMALL, trained_tensors
from url_models.training import batches


def test_an_unreadable_validation_image_is_found_before_the_first_step(work, monkeypatch):
    monkeypatch.setattr(batches.Batches, "load", lambda *_: pytest.fail("training began"))
    for path in Path("data/val/alpha-val3").iterdir():
        path.write_text("not an image")
    with pytest.raises(um.UserError, match="alpha-val3"):
        um.train("data", "new", **SMALL)


def test_an_unreadable_image_of_a_large_domain_leaves_a_checkpoint(work, monkeypatch):
    monkeypatch.setattr(batches, "CACHE_BYTES", 0)
    options, image = (
        SMALL | {"steps": 40, "batch_size": 6, "validate_every": 40},
        Path("data/train/alpha-train2/05.png"),
    )
    um.train("data", "whole", **options)
    whole = image.read_bytes()
    image.write_text("not an image")
    with pytest.raises(um.UserError, match=r"05\.png.*last\.pt has the \d+ steps so far"):
        um.train("data", "cut", **options)
    image.write_bytes(whole)
    um.train("data", "cut", **options)
    assert all(map(torch.equal, trained_tensors(work / "cut"), trained_tensors(work / "whole")))


@pytest.mark.parametrize("change", [None, "options", "pixels", "weights", "damage"])
def test_evaluate_carries_on_only_from_the_same_inputs(work, folders, teachers, change):
    fits, limit = [], [3]

    def head(features, labels):
        if len(fits) == limit[0]:
            raise KeyboardInterrupt
        return fits.append(1) or um.fit_head(features, labels, "ncc")

    arguments = {"backbone": "run", "data": ["data", folders[1]], "methods": ["pa", head], "episodes": 2}
    earlier = Path("results.txt").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        um.evaluate(**arguments, out="results.txt")
    assert Path("results.txt").read_bytes() == earlier
    kept = Path("results.unfinished.json")
    assert list(json.loads(kept.read_text())["domains"]) == ["data"]
    arguments |= {"options": {"config": {"pa": {"steps": 1}}}, "weights": {"backbone": teachers[1]}}.get(change, {})
    if change == "pixels":
        Path("data/test/alpha-test0/00.png").write_bytes(Path("data/test/alpha-test1/00.png").read_bytes())
    if change == "damage":
        kept.write_text(kept.read_text().replace('"mean": ', '"mean": -'))
    fits.clear(), limit.insert(0, None)
    results = um.evaluate(**arguments, out="results.txt")
    assert len(fits) == (4 if change else 2) and not kept.exists()
    assert results == json.loads(Path("results.txt").read_text())
    assert results["domains"] == um.evaluate(**arguments)["domains"]


@pytest.mark.parametrize("state", ["broken pipe", "closed", "absent"])
def test_a_closed_standard_error_costs_nothing(work, monkeypatch, state):
    reader, writer = os.pipe()
    os.close(reader)
    stream = io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True)
    if state != "broken pipe":
        stream.close()
    monkeypatch.setattr(sys, "stderr", None if state == "absent" else stream)
    um.train("data", "new", **SMALL)
    um.evaluate("new", "data", "ncc", episodes=1, out="new.json")
    assert Path("new.json").exists()
