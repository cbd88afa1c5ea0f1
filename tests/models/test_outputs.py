"""No output replaces an input, another kind of file, or part of another output."""

import os
import stat
import tempfile
import threading
from pathlib import Path

import pytest
import torch

import url_models as um
from tests.models.helpers import contents
from url_models.storage import writer

EVALUATE = "evaluate --backbone run --episodes 2 --methods ncc --data"
RETRIEVE, FIT = "retrieve --backbone run --data", "fit data/val --backbone run --out"
TRAIN, IMAGE = "train --backbone conv4 --image-size 12 --steps 1 --data", "data/val/alpha-val0/00.png"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{EVALUATE} data --out {IMAGE}", "is an input"),
        (f"{EVALUATE} data --out link.png", "is an input"),
        (f"{EVALUATE} data --out hard.png", "is an input"),
        (f"{EVALUATE} data --config config.toml --out data/../config.toml", "is an input"),
        (f"{EVALUATE} data --out run/best.pt", "run's own files"),
        (f"{EVALUATE} data --out run/settings.json", "run's own files"),
        (f"{EVALUATE} data --out store/manifest.json", "store's own files"),
        (f"{EVALUATE} data --out store/unfinished.json", "store's own files"),
        (f"{EVALUATE} data --out model.pt", "holds a classifier"),
        (f"{EVALUATE} data --out report.html", "holds a report"),
        (f"{EVALUATE} data --out predictions.csv", "holds a predictions"),
        (f"{EVALUATE} data --out data", "is a folder"),
        (f"{EVALUATE} data --out model.pt/results.json", "Not a directory"),
        (f"{EVALUATE} data --out loop", "symbolic links"),
        (f"{RETRIEVE} data --picture {IMAGE}", "is an input"),
        (f"{RETRIEVE} data --out results.txt", "holds a results"),
        (f"{RETRIEVE} data --out new.png --picture ./new.png", "both name"),
        (f"{RETRIEVE} store --out store/pixels.npy", "store's own files"),
        (f"{FIT} run/last.pt", "run's own files"),
        (f"{FIT} copied.pt", "holds a checkpoint"),
        (f"{FIT} {IMAGE}", "is an input"),
        ("predict model.pt data --out model.pt", "holds a classifier"),
        ("predict model.pt scan --out scan", "is an input"),
        ("report results.txt --out results.txt", "is an input"),
        ("report results.txt --out copied.pt", "holds a checkpoint"),
        ("prepare data --out run", "holds a run"),
        ("prepare store --out store", "is an input"),
        (f"{TRAIN} data --out store", "holds a store"),
        (f"{TRAIN} data --out editor", "settings.json that is not a run's"),
        ("distill --data alpha=data --teachers run --steps 1 --out run", "is an input"),
    ],
)
def test_a_harmful_output_is_refused(work, command, arguments, message):
    os.symlink(IMAGE, "link.png"), os.link(IMAGE, "hard.png"), os.symlink("loop", "loop")
    Path("copied.pt").write_bytes(Path("run/best.pt").read_bytes())
    Path("scan").write_bytes(Path(IMAGE).read_bytes())
    Path("editor").mkdir(), Path("editor/settings.json").write_text('{"theme": "dark"}')
    before = contents(work)
    assert message in command(*arguments.split(), fails=True)
    assert contents(work) == before


def test_functions_refuse_it_too(work):
    model, before = um.FewShotClassifier("run").fit("data/val"), contents(work)
    for write in (model.save, um.diagnose(torch.randn(8, 3), [0, 1] * 4).plot):
        with pytest.raises(um.UserError, match="holds a results file"):
            write("results.txt")
    with pytest.raises(um.UserError, match="is an input"):
        model.save(IMAGE)
    assert contents(work) == before


def test_each_kind_replaces_its_own(work, command):
    um.FewShotClassifier.load("model.pt").save("model.pt")
    for arguments in (
        f"{EVALUATE} data --out results.txt",
        f"{FIT} model.pt",
        "predict model.pt data",
        "report results.txt",
    ):
        command(*arguments.split())
    assert Path("predictions.csv").read_text().count("\n") == 201
    assert not list(work.glob(".*")) + list(work.glob("*unfinished*"))


def test_links_modes_and_pipes(work):
    model, expected = um.FewShotClassifier.load("model.pt"), Path("predictions.csv").read_text().replace(f"{work}/", "")
    Path("private.csv").touch(0o640), os.symlink("private.csv", "link.csv"), os.mkfifo("pipe.csv")
    reader = os.open("pipe.csv", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("link.csv", "pipe.csv"):
        um.write_predictions(model, ["data/val"], name)
    assert Path("link.csv").is_symlink() and stat.S_IMODE(os.stat("private.csv").st_mode) == 0o640
    assert os.read(reader, 1 << 16) == Path("private.csv").read_bytes()
    assert Path("private.csv").read_text().count("\n") == expected.count("\n") == 51
    os.close(reader)


def test_of_two_writers_one_wins_whole(tmp_path):
    together = threading.Barrier(2)

    def write(letter):
        with writer.atomic(tmp_path / "out") as scratch, scratch.open("w") as file:
            for _ in range(3):
                print(letter, file=file, flush=True)
                together.wait(10)

    threads = [threading.Thread(target=write, args=[letter]) for letter in ("a", "bb")]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert list(contents(tmp_path).values()) in ([b"a\n" * 3], [b"bb\n" * 3])


@pytest.mark.parametrize("locked", ["folder", "file"])
def test_what_cannot_be_written_is_refused_first(monkeypatch, request, locked):
    request.addfinalizer((folder := tempfile.TemporaryDirectory()).cleanup)  # pytest's own are private
    monkeypatch.chdir(folder.name)
    os.chmod(".", 0o777 if locked == "file" else 0o555)
    if locked == "file":
        Path("results.json").touch(0o444)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        with pytest.raises(um.UserError, match="Can't write"):
            writer.claim("results.json", "results")
    finally:
        os.seteuid(user)
