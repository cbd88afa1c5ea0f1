"""`add`, saving and sorting lose nothing in silence, and texts and labels come back as they were written."""

import csv
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import url_models as um
from tests.models.helpers import write_classes
from tests.models.stand_ins import use_bag_of_words
from url_models.classifier.labels.corrections import key_cell
from url_models.classifier.outputs import sorted_folders


@pytest.fixture
def model(teachers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("support"), {"ant": 5, "bee": 5})
    Path("new").mkdir()
    for number in range(3):
        shutil.move(f"support/{('ant', 'bee')[number % 2]}/0{4 - number // 2}.png", f"new/{number}.png")
    return um.FewShotClassifier(teachers[0]).fit("support")


@pytest.fixture
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    use_bag_of_words(monkeypatch)
    return um.TextClassifier()


def corrections(*rows):
    lines = [
        f"{example.path},{label},{'label' if label else 'drop'},{key_cell(example.key)}" for example, label in rows
    ]
    Path("corrections.csv").write_text("\n".join(["path,label,review_action,review_key", *lines]))
    return "corrections.csv"


def test_the_support_folder_does_not_undo_a_review(model, capsys):
    first, second, *_ = model.review().examples
    model.add(corrections((first, "bee"), (second, ""))).save("model.pt")
    assert "Added 0 example(s), relabelled 1 and dropped 1" in capsys.readouterr().err
    shutil.copy("new/0.png", "support/ant/later.png")
    again = um.load_classifier("model.pt").add("support")
    assert "Added 1 example(s), relabelled 0 and dropped 0" in capsys.readouterr().err
    assert again.review().counts == [2, 5]
    assert again.add([first.path], ["ant"]).review().counts == [3, 4]  # which is meant


def test_nor_does_it_undo_a_correction_that_was_written_by_hand(model):
    Path("fix.csv").write_text("support/ant/00.png,bee")
    assert model.add("fix.csv").add("support").review().counts == [2, 5]


def test_a_correction_goes_only_to_the_picture_that_was_seen(model):
    replaced, moved, kept = model.review("new").to_label
    file = corrections((replaced, "plum"), (moved, "plum"), (kept, "kiwi"))
    Image.new("RGB", (9, 9), "white").save(replaced.path)
    os.remove(moved.path)
    with pytest.warns(UserWarning, match="moved or changed"):
        assert model.add(file).classes_.tolist() == ["ant", "bee", "kiwi"]


def test_a_save_does_not_replace_anothers_work(model):
    model.save("model.pt")
    first, second = (um.load_classifier("model.pt") for _ in range(2))
    first.add("new/0.png", ["cow"]).save("model.pt")
    first.add("new/1.png", ["cow"]).save("model.pt")
    with pytest.raises(um.UserError, match="changed since it was loaded"):
        second.add("new/2.png", ["doe"]).save("model.pt")


@pytest.mark.slow
def test_two_adds_at_once(model):
    model.save("model.pt")
    for number, label in enumerate(("cow", "doe")):
        Path(f"{label}.csv").write_text(f"new/{number}.png,{label}")
    command = [sys.executable, "-m", "url_models", "add", "model.pt", "--out", "model.pt"]
    environment = os.environ | {"PYTHONPATH": str(Path(um.__file__).parents[1])}
    runs = [subprocess.Popen([*command, file], env=environment) for file in ("cow.csv", "doe.csv")]
    assert [run.wait() for run in runs] == [0, 0]
    assert um.load_classifier("model.pt").classes_.tolist() == ["ant", "bee", "cow", "doe"]


def test_the_private_file_survives_a_link_a_kill_and_a_pickle(model):
    model.save("model.pt")
    Path("latest.pt").symlink_to("model.pt")
    before = Path("model.pt").read_bytes()
    um.load_classifier("latest.pt").add("new/0.png", ["ant"]).save("latest.pt")
    pickle.loads(pickle.dumps(um.load_classifier("model.pt"))).save("model.pt")
    assert um.load_classifier("model.pt").review().examples[-1].name == "new/0.png"
    Path("model.pt").write_bytes(before)  # as a kill between the two files leaves it
    assert all(example.path for example in um.load_classifier("latest.pt").review().examples)


def test_nothing_stays_of_the_last_example(texts):
    model = um.TextClassifier.from_names(["billing", "delivery"]).add(["My card is 1234"], ["billing"])
    model.save("model.pt")
    model.remove(["My card is 1234"]).save("model.pt")
    assert not any(b"1234" in file.read_bytes() for file in Path().iterdir())


def test_sorted_folders_give_back_their_classes_modes_and_dates(model):
    labels = ["cat/dog", "50%2F", "con"]
    model.fit("new", labels)
    os.chmod("new/0.png", 0o600), os.utime("new/0.png", (1e9, 1e9))
    um.write_predictions(model, "new", "found.csv", copy_to="sorted")
    copy = Path("sorted/cat%2Fdog/0.png").stat()
    assert (copy.st_mode & 0o777, copy.st_mtime) == (0o600, 1e9)
    assert model.fit("sorted").classes_.tolist() == sorted(labels)


def test_copying_reads_each_namesake_once_and_leaves_no_stub(tmp_path, monkeypatch):
    files, read, digest = [tmp_path / f"{number}/photo.png" for number in range(30)], [], sorted_folders._digest
    monkeypatch.setattr(sorted_folders, "_digest", lambda path: read.append(path) or digest(path))
    for _ in range(2):
        copier = sorted_folders.Copier(tmp_path / "sorted", ["a"], [])
        for file in files:
            file.parent.mkdir(exist_ok=True), file.write_text(str(file)), copier.copy(file, "a")
    assert len(list((tmp_path / "sorted/a").iterdir())) == 30 and len(read) == 90
    monkeypatch.setattr(shutil, "copy2", lambda _, target: target.write_text("half") and sys.exit(target.name))
    with pytest.raises(SystemExit, match=r"^\.url-models"):
        copier.copy(Path(__file__), "a")


def test_texts_and_labels_come_back_as_written(texts):
    written, labels = ["Hello,\n\nZoë", "'=1+1 is odd", "'- a list", "=sum"], ["'=a", "b", "=a", "b"]
    pd.DataFrame({"text": written, "label": labels}).to_csv("table.csv", index=False)
    for _ in range(2):
        assert [(example.name, example.label) for example in texts.fit("table.csv").review().examples] == list(
            zip(written, labels, strict=True)
        )
        shutil.move("table.csv", "inbox.csv")
        um.write_predictions(texts, "inbox.csv", "found.csv")
        assert Path(shutil.copy("found.csv", "table.csv")).read_bytes().startswith(b"\xef\xbb\xbf")


def test_only_refused_rows_name_the_unknown_label(model):
    um.write_predictions(model, "support", "found.csv", unknown="other", threshold=0.6)
    rows = {
        (row["label"] == "other", row["unknown_label"])
        for row in csv.DictReader(Path("found.csv").read_text().splitlines())
    }
    assert (False, "") in rows and rows <= {(True, "other"), (False, "")}


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("cell", [np.array(["a", "b"]), ["a"], [], ("a",), {"a"}, [1, 2], "{a,b}"], ids=str)
def test_a_list_in_a_cell_is_refused(texts, cell, multi_label):
    pd.DataFrame({"text": ["one", "two"], "labels": [cell, "c"]}).to_csv("table.csv")
    with pytest.raises(um.UserError, match="looks like a list"):
        texts.fit("table.csv", multi_label=multi_label)


@pytest.mark.parametrize("heading", ["label2", "Label 2", "label.1", "second label"])
def test_a_second_column_of_labels_is_refused(texts, heading):
    Path("table.csv").write_text(f"text,label,{heading}\none,[urgent],b\ntwo,b,\n")
    with pytest.raises(um.UserError, match="second column of labels"):
        texts.fit("table.csv", multi_label=True)
