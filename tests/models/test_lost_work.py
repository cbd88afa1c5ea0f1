"""What fails late costs only what was not yet finished."""

import io
import json
import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import url_models as um
from tests.models.helpers import SMALL, trained_tensors
from url_models.data.images import read_image
from url_models.methods.heads.ncc import Ncc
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


@pytest.mark.parametrize("split", ["train", "val", "test"])
@pytest.mark.parametrize("source", ["data", "store"])
def test_a_run_is_reused_only_on_the_pixels_that_it_used(work, capsys, source, split):
    um.train(source, "new", **SMALL)
    for path in Path(f"data/{split}/alpha-{split}0").iterdir():
        Image.open(path).rotate(90).save(path)
    with pytest.raises(um.UserError, match=f"other pixels than alpha-{split}0"):
        um.prepare("data", "store")
    shutil.rmtree("store"), um.prepare("data", "store")
    with nullcontext() if split == "test" else pytest.raises(um.UserError, match="holds a run on other pixels"):
        um.train(source, "new", **SMALL)
        assert "finished already" in capsys.readouterr().err


def test_an_unfinished_store_takes_up_changed_pixels(work, monkeypatch):
    damaged, reads = Path("data/train/alpha-train3/00.png"), []
    whole = damaged.read_bytes()
    damaged.write_text("not an image")
    with pytest.raises(um.UserError, match=r"00\.png"):
        um.prepare("data", "new")
    damaged.write_bytes(whole), Path("data/train/alpha-train1/00.png").write_bytes(whole)
    with monkeypatch.context() as patch:
        patch.setattr("url_models.data.images.read_image", lambda path, _: reads.append(path) or read_image(path))
        um.prepare("data", "new")
    assert np.array_equal(*(list(um.load_domain(path).read(range(200))) for path in ("new", "data")))
    assert not any("-test" in path or "train0" in path for path in reads)  # those came earlier, and are the same


@pytest.mark.parametrize("change", [None, "options", "pixels", "weights", "damage", "own method", "own transform"])
def test_evaluate_carries_on_only_from_the_same_inputs(work, folders, teachers, monkeypatch, change):
    fits, limit, fit = [], [3], Ncc.fit

    def counted(self, task):
        if len(fits) == limit[0]:
            raise KeyboardInterrupt
        return fits.append(1) or fit(self, task)

    monkeypatch.setattr(Ncc, "fit", counted)
    arguments = {"backbone": "run", "data": ["data", folders[1]], "methods": ["pa", "ncc"], "episodes": 2}
    if change == "own method":  # whose helpers may have been mended since
        arguments["methods"] = ["pa", lambda features, labels: um.fit_head(features, labels, "ncc")]
    if change == "own transform":
        arguments["transform"] = lambda image: torch.tensor(np.array(image)).permute(2, 0, 1) / 255
    earlier = Path("results.txt").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        um.evaluate(**arguments, out="results.txt")
    assert Path("results.txt").read_bytes() == earlier
    kept = Path("results.unfinished.json")
    assert list(json.loads(kept.read_text())["domains"]) == ["data"]
    arguments |= {"options": {"config": {"pa": {"steps": 1}}}, "weights": {"backbone": teachers[1]}}.get(change, {})
    if change == "pixels":
        for path in Path("data/test").rglob("00.png"):
            path.write_bytes(path.with_name("01.png").read_bytes())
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
