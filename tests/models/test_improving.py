"""Familiarity, duplicates, `review`, `add`, `score`, and labels from a table."""

import csv
import io
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import url_models as um
from tests.models.helpers import write_classes
from tests.models.test_stored_formats import STORED, teacher
from url_models.classifier.fit.estimate import with_interval
from url_models.classifier.review.findings import most_useful
from url_models.data.images import read_image


@pytest.fixture
def support(tmp_path):
    return write_classes(tmp_path / "support", {"<b>ant<b>": 8, "bee": 8, "cow": 8})


@pytest.mark.parametrize("shots", [2, 5, 30])
def test_familiarity_is_about_uniform_on_known_classes(shots):
    known, strange = [], []
    for _ in range(20):
        centres, labels = torch.randn(10, 48), torch.arange(5 * shots + 100) % 5
        rows = centres[labels] + torch.randn(len(labels), 48)
        model = um.FeatureClassifier().fit(rows[100:], labels[100:])
        known += model.familiarity(rows[:100]).tolist()
        strange += model.familiarity(centres[labels[:100] + 5] + torch.randn(100, 48)).tolist()
    known, strange = np.array(known), np.array(strange)
    assert np.mean(known < 0.05) <= 0.08 and min(*known, *strange) >= 0 and known.max() <= 1
    assert roc_auc_score(np.arange(4000) < 2000, np.concatenate([known, strange])) > 0.95
    if shots == 30:  # with few, a left-out example has markedly fewer classmates than a new one
        np.testing.assert_allclose(np.quantile(known, [0.05, 0.25, 0.5, 0.75]), [0.05, 0.25, 0.5, 0.75], atol=0.04)


def test_unknown_labels_keep_their_types():
    centres, labels = 5 * torch.randn(4, 16), torch.arange(30) % 3
    rows = centres[labels] + torch.randn(30, 16)
    model = um.FeatureClassifier("ncc").fit(rows, labels)
    for unknown in (-1, "other"):
        assert model.predict(centres, unknown=unknown).tolist() == [0, 1, 2, unknown]
    assert model.predict(centres, unknown=-1, threshold=0).tolist() == model.predict(centres).tolist()
    for options, message in [({"unknown": 2}, "one of the classes"), ({"unknown": 7, "threshold": 5}, "at most 1")]:
        with pytest.raises(um.UserError, match=message):
            model.predict(centres, **options)
    with pytest.warns(UserWarning, match="one example of each class"):
        assert um.FeatureClassifier().fit(rows[:3], labels[:3]).familiarity(rows[3:]).min() > 0.05


def test_the_estimate_is_of_the_support_set_alone():
    centres, labels = 0.5 * torch.randn(5, 64), torch.arange(315) % 5
    rows = centres[labels] + torch.randn(315, 64)
    alone, helped = (um.FeatureClassifier().fit(rows[:15], labels[:15], unlabelled=more) for more in (None, rows[15:]))
    assert helped.score(rows[15:], labels[15:]) > alone.score(rows[15:], labels[15:])
    assert helped.estimate_ == alone.estimate_


def test_wilsons_interval():
    assert with_interval(81, 263)[1:3] == pytest.approx((25.53, 36.62), abs=0.01)  # Newcombe (1998), table II


def test_copies_change_neither_the_estimate_nor_the_confidence(teachers):
    pixels = np.random.default_rng(0).integers(256, size=(18, 6, 6, 3), dtype=np.uint8)  # nothing to learn
    images, labels = [Image.fromarray(image).resize((48, 48)) for image in pixels], [0, 1, 2] * 6
    copies = [image.resize((40, 40)) for image in images]
    for image in images:
        image.save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling=0)
        copies.append(buffer.getvalue())
    plain = um.FewShotClassifier(teachers[0]).fit(images, labels)
    exact, near = (um.FewShotClassifier(teachers[0]).fit(images + more, labels * 3) for more in (2 * images, copies))
    assert exact.estimate_ == plain.estimate_ and plain.estimate_.accuracy < 60 and near.estimate_.accuracy < 60
    np.testing.assert_allclose(exact.predict_proba(images), plain.predict_proba(images), atol=1e-3)
    assert near.estimate_.tested == 18
    assert abs(near.predict_proba(images).max(1).mean() - plain.predict_proba(images).max(1).mean()) < 0.02
    assert [len(group) for group in near.review().duplicates] == [3] * 18 and not plain.review().duplicates


def test_a_fixed_cameras_images_are_not_copies(teachers):
    draws = np.random.default_rng(0)
    images = draws.integers(20, 236, (24, 24, 3)) + draws.integers(-2, 3, (12, 24, 24, 3))
    images[::2, :2, :2] += 15
    model = um.FewShotClassifier(teachers[0]).fit(images.astype(np.uint8), [0, 1] * 6)
    assert model.estimate_.tested == 12


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.sources, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_review_finds_what_was_planted(teachers, support, tmp_path):
    shutil.move(support / "cow/07.png", support / "bee/wrong.png")
    shutil.copy(support / "cow/00.png", support / "cow/copy.png")
    unlabelled = write_classes(
        tmp_path / "unlabelled", {"a": 10, "b": 10, "c": 10, "new": 10}
    )  # the same three classes, and more
    review = um.FewShotClassifier(teachers[0]).fit(support).review(unlabelled)
    assert [(Path(label.name).name, label.label, label.predicted) for label in review.wrong_labels] == [
        ("wrong.png", "bee", "cow")
    ]
    assert [[Path(example.name).name for example in group] for group in review.duplicates] == [["00.png", "copy.png"]]
    assert review.confusion.tolist() == [[8, 0, 0], [0, 8, 1], [0, 0, 7]] and review.counts == [8, 9, 8]
    assert len({example.name for example in review.to_label}) == 24
    page = Page(review.save(tmp_path / "review.html"))
    assert (
        "<b>ant<b>" in page.text
        and len(page.sources) == 25 + 24
        and all(source.startswith("data:") for source in page.sources)
    )
    with pytest.raises(um.UserError, match="is an input"):
        review.save(unlabelled / "a/00.png")


def test_what_to_label_is_doubtful_central_and_varied():
    points = torch.tensor([0.0, 0.1, 0.2, 5.0, 5.1, 5.2, 9.0, 9.1, 9.2])
    alike, doubt = (-(points[:, None] - points).square()).exp(), torch.tensor([0.5, 0.01, 0.9]).repeat_interleave(3)
    assert most_useful(alike, torch.zeros(9), doubt)[:3] == [7, 1, 4]
    assert most_useful(alike, alike[7], doubt)[0] == 1


@pytest.mark.parametrize("method", ["auto", "mokd"])
def test_add_equals_fitting_on_all(teachers, support, tmp_path, monkeypatch, method):
    files = sorted(support.rglob("*.png"))
    labels, read = [file.parent.name for file in files], []
    options = {"unlabelled": support / "cow"} if method == "auto" else {}
    expected = um.FewShotClassifier(teachers[0], method).fit(files, labels, **options)
    um.FewShotClassifier(teachers[0], method).fit(files[:12], labels[:12], **options).save(tmp_path / "model.pt")
    model = um.FewShotClassifier.load(tmp_path / "model.pt")
    monkeypatch.setattr(
        "url_models.data.images.read_image", lambda image, depth: read.append(image) or read_image(image, depth)
    )
    assert model.add(files[12:], labels[12:]).estimate_ == expected.estimate_ and read == files[12:]
    np.testing.assert_allclose(model.predict_proba(files), expected.predict_proba(files), atol=1e-3)


def test_what_add_refuses(teachers, support):
    model = um.FewShotClassifier(teachers[0]).fit(support)
    for refuser, more, message in [
        (um.FewShotClassifier(teachers[0], "tsa:steps=1").fit(support), (support,), "tsa tuned.*Fit again"),
        (um.FewShotClassifier.load(STORED / "classifier-auto.pt", teacher()), (support,), "without its support set"),
        (model, ([support / "bee/00.png"], [3]), "text for text"),
        (model, ([b"no image"], ["new"]), "given as bytes"),
    ]:
        with pytest.raises(um.UserError, match=message):
            refuser.add(*more)
    assert len(model.classes_) == 3 and sum(model.review().counts) == 24


def test_score(teachers, support):
    model = um.FewShotClassifier(teachers[0]).fit(support)
    assert model.score(sorted((support / "bee").iterdir()), ["bee"] * 6 + ["cow"] * 2) == 0.75
    (support / "cow").rename(support / "doe")
    with pytest.warns(UserWarning, match="doesn't know doe"):
        assert model.score(support) == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nbee/00.png,a b\ncow/01.png,é\n",
        "\ufeffPath;Label;;\r\nbee\\00.png;a b;;\r\n;;;\r\ncow\\01.png;e\u0301;;",
        'bee/00.png, "a b"\rcow/01.png,é \r\r',
        "sep=;\nid;label;file\n1;a\xa0b;bee/00.png\n2;é;cow/01.png\n",
        "Produce, May;\r\n\r\nimage;class\r\nbee/00.png;a b\r\ncow/01.png;é\r\n",
        "Produce\nArt,Bild\na  b,bee/00.png\n\u200bé,cow/01.png\n",
        "Bild\tArt\nbee/00.png\ta b\ncow/01.png\té\nbee/00.png\ta b\n",
    ],
)
def test_tables_as_spreadsheets_save_them(support, text):
    (support / "labels.csv").write_bytes(text.encode())
    expected = [support / "bee/00.png", support / "cow/01.png"], ["a b", "é"]
    paths, labels = um.FewShotClassifier.read_examples(support / "labels.csv")
    assert (paths, labels.tolist()) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("bee/00.png,é".encode("cp1252"), "CSV UTF-8"),
        ("bee/00.png,a".encode("utf-16"), "CSV UTF-8"),
        (b"\n", "is empty"),
        (b"path,label\n", "no row"),
        (b"a,b,c\n1,2,3", "Head two of them"),
        (b"path,label\nbee/00.png,big, red", "Line 2 .* more cells"),
        (b"bee/99.png,a", "Line 1 .* not a file"),
        (b"bee/00.png,a\nbee/00.png,b", "Line 2 .* after 'a'"),
    ],
)
def test_bad_tables(support, content, message):
    (support / "labels.csv").write_bytes(content)
    with pytest.raises(um.UserError, match=message):
        um.FewShotClassifier.read_examples(support / "labels.csv")


def test_the_commands_in_turn(teachers, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("support"), {"=1": 8, "bee": 8, "cow": 8})
    Path("more").mkdir()
    shutil.move("support/cow", "more")
    assert "8 unlabelled" in command(
        "fit", "support", "--backbone", teachers[0], "--unlabelled", "more", "--out", "a.pt"
    )
    assert "Labels to check: 0" in command("review", "a.pt", "--unlabelled", "more")
    command("predict", "a.pt", "support", "more", "--unknown", "other", "--out", "out/found.csv")
    rows = list(csv.DictReader(Path("out/found.csv").read_text().splitlines()))
    assert list(rows[0]) == ["path", "label", "confidence", "familiarity", "unknown_label"]
    assert [row["label"] for row in rows] == ["'=1"] * 8 + ["bee"] * 8 + ["other"] * 8
    assert "3 classes" in command("add", "a.pt", "more", "--out", "b.pt")
    assert "Passing over 8" in command("add", "a.pt", "out/found.csv", "--out", "c.pt")
    assert um.FewShotClassifier.load("c.pt").review().counts == [8, 8]
    assert "Accuracy: 100.0%" in command("score", "b.pt", "more")
    assert "3 classes" in command("add", "a.pt", "more", "--out", "a.pt")
    assert "holds a classifier" in command("review", "a.pt", "--out", "b.pt", fails=True)
    assert "--unknown" in command("predict", "a.pt", "more", "--threshold", "0.1", fails=True)
