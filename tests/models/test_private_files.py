"""A classifier's file can be handed on: its examples' pictures and names stay in another."""

import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import url_models as um
from tests.models.helpers import contents
from tests.models.test_stored_formats import STORED, staged_network


def test_the_file_and_the_pickle_hold_no_picture_or_name(work):
    model, thumbnail = (
        um.FewShotClassifier.load("model.pt"),
        torch.load("model.pt.private")["previews"]["thumbnails"][0],
    )
    for shipped in (Path("model.pt").read_bytes(), pickle.dumps(model.add("data/test"))):
        assert b".png" not in shipped and b"data/val" not in shipped and thumbnail.numpy().tobytes() not in shipped


@pytest.mark.parametrize("private", ["there", "missing", "damaged", "another's"])
def test_review_says_what_it_lacks_and_add_needs_nothing(work, recwarn, private):
    if private == "missing":
        Path("model.pt.private").unlink()
    if private == "damaged":
        Path("model.pt.private").write_text("damaged")
    if private == "another's":
        um.FewShotClassifier("run").fit("data/test").save("other.pt")
        shutil.copy("other.pt.private", "model.pt.private")
    model = um.FewShotClassifier.load("model.pt").add(["data/val/alpha-val0/00.png"], ["alpha-val1"])
    page = model.review().save("review.html").read_text()
    assert model.review().counts == [9, 11, 10, 10, 10] and "00.png" in page
    assert (
        ("49 of the 50 examples" in page)
        == any(".private" in str(said.message) for said in recwarn)
        == (private != "there")
    )


def test_saving_an_older_file_again_separates_the_two(tmp_path):
    old = torch.load(STORED.with_name("4") / "classifier-auto.pt")["support"]
    um.FewShotClassifier.load(STORED.with_name("4") / "classifier-auto.pt", staged_network()).save(tmp_path / "new.pt")
    assert old["thumbnails"][0].numpy().tobytes() not in (tmp_path / "new.pt").read_bytes()
    assert torch.equal(torch.load(tmp_path / "new.pt.private")["previews"]["thumbnails"], old["thumbnails"])
    model = um.FewShotClassifier.load(tmp_path / "new.pt", staged_network())
    assert model.add(um.load_domain(STORED / "store").read([1]), ["d"]).review().counts == [
        1,
        2,
        2,
        1,
    ]  # it knows that image again


def test_neither_file_is_written_if_one_cannot_be(work):
    shutil.copy("run/best.pt", "model.pt.private")
    before = contents(work)
    with pytest.raises(um.UserError, match="holds a checkpoint"):
        um.FewShotClassifier("run").fit("data/test").save("model.pt")
    assert contents(work) == before


def test_adding_in_other_threads_loses_nothing_and_spoils_no_prediction(work):
    model, folders = um.FewShotClassifier.load("model.pt"), sorted(Path("data/test").iterdir())[:3]
    expected = model.predict("data/val")
    adders = [threading.Thread(target=model.add, args=(folder, [folder.name] * 10)) for folder in folders]

    def files():
        for number, file in enumerate(sorted(Path("data/val").rglob("*.png"))):
            for step in (threading.Thread.start, threading.Thread.join) if number == 40 else ():
                list(map(step, adders))
            yield file

    assert np.array_equal(model.predict(files()), expected) and len(model.classes_) == 8


def test_loading_leaves_the_callers_safe_globals(work):
    with torch.serialization.safe_globals([np.dtype]):
        um.FewShotClassifier.load("model.pt")
        assert np.dtype in torch.serialization.get_safe_globals()
