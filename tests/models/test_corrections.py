"""The correction loop: the review page in a browser, its CSV, `remove`, and sorting into folders."""

import base64
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import url_models as um
from tests.models.browser import Browser
from tests.models.helpers import contents, write_classes
from tests.models.stand_ins import use_bag_of_words
from tests.models.test_improving import Page
from url_models.backbones.embedder import Embedder
from url_models.classifier.labels.corrections import key_cell
from url_models.classifier.labels.spelling import folder_name

HOSTILE = "=<img src=x onerror=\"document.title='run'\">, é"


@pytest.fixture
def model(teachers, tmp_path, monkeypatch):
    """One image is misfiled, one is a copy, and those in new/ have no label."""
    monkeypatch.chdir(tmp_path)
    write_classes(Path("support"), {HOSTILE: 7, "bee": 7, "cow": 7})
    Path("new").mkdir()
    for number, folder in enumerate(sorted(Path("support").iterdir())):
        shutil.move(folder / "06.png", f"new/{number}.png")
    shutil.move("support/cow/05.png", "support/bee/wrong.png")
    shutil.copy("support/cow/00.png", "support/cow/copy.png")
    return um.FewShotClassifier(teachers[0]).fit("support")


def labels_of(model):
    return {"/".join(Path(example.name).parts[-2:]): example.label for example in model.review().examples}


def forbid_embedding(monkeypatch):
    monkeypatch.setattr(Embedder, "embed", lambda *_: pytest.fail("something was embedded"))


def test_corrections_need_neither_the_files_nor_the_backbone(model, teachers, monkeypatch):
    keys = {example.name: key_cell(example.key) for example in model.review().examples}
    rows = [("support/bee/wrong.png", "cow", "label"), ("support/cow/copy.png", "", "drop")]
    lines = ["Path;Label;Review Action;Review Key", *(";".join([*row, keys[row[0]]]) for row in rows)]
    Path("corrections.csv").write_text("\r\n".join(lines), "utf-8-sig")
    shutil.move("support/bee/wrong.png", "support/cow")
    os.remove("support/cow/copy.png")
    expected = um.FewShotClassifier(teachers[0]).fit("support").predict_proba("new")
    shutil.rmtree("support")
    with monkeypatch.context() as patch:
        forbid_embedding(patch)
        model.add("corrections.csv").add("corrections.csv")  # the second time must not drop the copy's original
    assert model.review().counts == [6, 6, 6] and "cow/00.png" in labels_of(model)
    np.testing.assert_allclose(model.predict_proba("new"), expected, atol=1e-3)
    for line, message in [("a.png,x,delete,", "Write label or drop"), ("a.png,,drop,1e5", "no valid review_key")]:
        Path("bad.csv").write_text(f"path,label,review_action,review_key\n{line}")
        with pytest.raises(um.UserError, match=message):
            model.add("bad.csv")


def test_remove_equals_fitting_on_the_rest(model, teachers, monkeypatch):
    pixels = np.array(Image.open("support/cow/01.png"))
    for name in ("copy", "01"):
        os.remove(f"support/cow/{name}.png")
    with monkeypatch.context() as patch:
        forbid_embedding(patch)
        for arguments, options, message in [
            ((["support/cow/02.png", "new/0.png"],), {}, "nothing is removed: new/0.png"),
            ((), {"classes": ["cov"]}, "Did you mean 'cow'"),
            ((), {"classes": {"bee", "cow"}}, "at least 2 classes"),
            ((), {}, "Say which"),
        ]:
            with pytest.raises(um.UserError, match=message):
                model.remove(*arguments, **options)
        assert model.review().counts == [6, 7, 6]
        model.remove(["support/cow/copy.png", pixels], classes=["bee"])
    shutil.rmtree("support/bee")
    expected = um.FewShotClassifier(teachers[0]).fit("support")
    assert labels_of(model) == labels_of(expected) and model.estimate_ == expected.estimate_
    np.testing.assert_allclose(model.predict_proba("new"), expected.predict_proba("new"), atol=1e-3)


def test_the_remove_command_keeps_its_input(model, command):
    model.save("model.pt")
    assert "is an input" in command("remove", "model.pt", "--class", "bee", "--out", "model.pt", fails=True)
    assert "2 classes and 11 examples" in command(
        "remove", "model.pt", "support/cow/01.png", "--class", "bee", "--out", "b.pt"
    )
    assert b"support/bee" not in Path("b.pt.private").read_bytes()


def test_the_page_leads_with_what_to_do_in_sharp_pictures(teachers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in write_classes(Path("support"), {"ant": 3, "bee": 3}).rglob("*.png"):
        Image.open(file).resize((900, 600)).save(file)
    um.FewShotClassifier(teachers[0]).fit("support").save("model.pt")
    shutil.copy("support/bee/00.png", "support/ant/00.png")  # no longer the example
    os.remove("support/ant/01.png")
    monkeypatch.chdir("support")
    page = Page(um.FewShotClassifier.load("../model.pt").review().save("../review.html"))
    widths = [Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).width for source in page.sources]
    assert sorted(widths) == [64] * 2 + [448] * 4
    titles = ["Labels to check", "What to label next", "Most confused pairs", "Confusion matrix"]
    assert sorted(titles, key=page.text.index) == titles


def test_copies_overwrite_nothing_and_stay_in_their_folder(teachers, model, command):
    files = sorted(Path("support").rglob("0[0-4].png"))
    model.fit(files, ["../up"] * 5 + ["bee"] * 5 + ["con"] * 5).save("model.pt")
    Path("sorted/bee").mkdir(parents=True)
    Path("sorted/bee/1.png").write_bytes(b"mine")
    before = contents(Path())
    for _ in range(2):
        command("predict", "model.pt", "new", "--copy-to", "sorted")
    copies = {"sorted/%2E.%2Fup/0.png": "0", "sorted/bee/1 (2).png": "1", "sorted/%63on/2.png": "2"}
    after = contents(Path())
    assert after.pop(Path("predictions.csv"))
    assert after == before | {Path(copy): before[Path(f"new/{name}.png")] for copy, name in copies.items()}
    assert "lies in new" in command("predict", "model.pt", "new", "--copy-to", "new/sorted", fails=True)
    assert "is a file" in command("predict", "model.pt", "new", "--copy-to", "model.pt", fails=True)
    assert [folder_name(label) for label in ("..", "a\\b", "50% é", 3)] == ["%2E%2E", "a%5Cb", "50% é", "3"]


@pytest.mark.needs("selenium")
def test_the_round_trip_in_a_browser(model, chromium, command):
    from selenium.webdriver import Keys
    from selenium.webdriver.support.select import Select

    model.save("model.pt")
    before, page = labels_of(model), Browser(chromium, model.review("new"))
    page.press(Keys.RIGHT, Keys.ENTER)  # the first card is the misfiled image
    page.click("new/0.png", "select")
    Select(page.card("new/0.png").find_element("tag name", "select")).select_by_index(1)
    page.click("new/1.png", "img")
    page.press("B", Keys.TAB, Keys.ENTER)
    page.click("new/2.png", "img")
    page.press("co", Keys.ENTER)  # a new class, which starts as a known one does
    page.click("cow/copy.png", ".drop")
    chromium.find_element("tag name", "summary").click()
    page.click("bee/01.png", "img")
    page.press(Keys.DELETE, Keys.RIGHT, Keys.DELETE, Keys.ESCAPE)
    page.click("bee/03.png", ".drop")
    page.click("bee/03.png", ".undo")
    assert (
        HOSTILE in page.card("new/0.png").text and chromium.find_element("id", "status").text == "6 changes, not saved"
    )
    file = page.saved()
    assert "'=<img" in file.read_text("utf-8-sig")
    assert "holds a corrections file" in command("predict", "model.pt", "new", "--out", file, fails=True)
    command("add", "model.pt", file, "--out", "model.pt")
    del before["cow/copy.png"], before["bee/01.png"]
    changed = {"bee/wrong.png": "cow", "new/0.png": HOSTILE, "new/1.png": "bee", "new/2.png": "co"}
    assert labels_of(um.FewShotClassifier.load("model.pt")) == before | changed


@pytest.mark.needs("selenium")
def test_texts_with_several_labels_in_a_browser(chromium, tmp_path, monkeypatch):
    from selenium.webdriver import Keys

    monkeypatch.chdir(tmp_path)
    use_bag_of_words(monkeypatch)
    model = um.TextClassifier().fit(["first", "second", "third", "fourth"], [["a", "b"], ["a"], [], ["b"]])
    page = Browser(chromium, model.review([hostile := HOSTILE + "</script>", "plain"]))
    chromium.find_element("tag name", "summary").click()
    page.click("first", ".labels button")
    page.click("second", ".none")
    page.click("fourth", ".drop")
    page.click("plain", ".none")
    page.click(hostile, "blockquote")
    page.press("a", Keys.ENTER, "b", Keys.ENTER)
    found = {example.name: example.label for example in model.add(page.saved()).review().examples}
    assert found == {"first": ["b"], "second": [], "third": [], "plain": [], hostile: ["a", "b"]}


@pytest.mark.needs("selenium")
def test_a_matrix_of_sixty_classes_fits_the_window(chromium, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    use_bag_of_words(monkeypatch)
    texts = [f"topic{number % 60} word{number}" for number in range(120)]
    Browser(
        chromium, um.TextClassifier().fit(texts, [f"a rather long name, {text.split()[0]}" for text in texts]).review()
    )
    assert len(chromium.find_elements("css selector", ".matrix thead th")) == 60
    assert chromium.execute_script("return document.documentElement.scrollWidth <= innerWidth")
