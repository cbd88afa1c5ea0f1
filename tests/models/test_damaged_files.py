"""A damaged file of any kind gives just what the whole one did, or is refused by name."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import url_models as um
from tests.models.helpers import SMALL, contents
from tests.models.test_images import all_pixels
from tests.models.test_stored_formats import STORED
from url_models.evaluation.results import load_results, merged


def weights(network):
    return [tensor.numpy().tobytes() for tensor in network.state_dict().values()]


def read_store(path="store"):
    domain = um.load_domain(path)
    return domain.name, domain.classes, all_pixels(domain).tobytes()


def read_classifier():
    model = um.FewShotClassifier.load("model.pt")
    return model.classes_.tolist(), model.estimate_, model.predict_proba("data/val/alpha-val0").tolist()


READERS = {
    "run/best.pt": lambda: weights(um.load_backbone("run")),
    "run/last.pt": lambda: weights(um.train("alpha=data", "run", **SMALL | {"steps": 30})),
    "model.pt": read_classifier,
    "results.txt": lambda: merged({"run": load_results("results.txt")}),
    **{f"store/{name}": read_store for name in ("manifest.json", "index.npy", "pixels.npy", "checksums.npy")},
}


@contextmanager
def replaced(path, content):
    whole = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(whole)


@st.composite
def damaged(draw, whole):
    # Headers and directories lie at the ends, where a uniform draw would seldom fall.
    near_an_end = st.integers(-min(4000, len(whole)), min(4000, len(whole)) - 1)
    place = draw(near_an_end | st.integers(0, len(whole) - 1)) % len(whole)
    flipped = [bytes([whole[place] ^ mask]) for mask in (1, 4, 16, 255)]
    middle = draw(st.sampled_from([*flipped, b"", whole[place : place + 1] * 2]))
    return whole[:place] + draw(st.sampled_from([middle + whole[place + 1 :]] * 4 + [b"", bytes(len(whole) - place)]))


@pytest.mark.parametrize("name", READERS)
def test_any_damage_to_the_bytes(work, name):
    path, expected = Path(name), READERS[name]()

    @settings(max_examples=20 if name == "run/last.pt" else 60)
    @given(damaged(path.read_bytes()))
    def check(content):
        with replaced(path, content):
            try:
                assert READERS[name]() == expected
            except um.UserError as error:
                assert path.parts[0] in str(error)

    check()


def entries(content, depth=4):
    """Every (container, key), but for the tail of a long list or of a state dict."""
    keys = (
        list(content)[:14]
        if isinstance(content, dict)
        else range(min(2, len(content)))
        if type(content) is list
        else ()
    )
    for key in keys if depth else ():
        yield content, key
        if isinstance(content[key], dict | list):
            yield from entries(content[key], depth - 1)


@pytest.mark.parametrize("name", ["run/best.pt", "model.pt", "results.txt", "store/manifest.json"])
def test_any_entry_missing_or_of_another_type(work, name):
    """With sound checksums or none, as when another program has written the file."""
    path, whole = Path(name), Path(name).read_bytes()
    use = {"results.txt": lambda: um.format_results(load_results(path))}.get(name, READERS[name])

    @settings(max_examples=80)
    @given(st.integers(0, 10**6), st.sampled_from(["absent", None, -1, "text", [], [[1]], {}, {"a": 1}, float("nan")]))
    def check(choice, value):
        path.write_bytes(whole)
        content = torch.load(path) if path.suffix == ".pt" else json.loads(whole)
        content.pop("checksum", None)
        container, key = (found := list(entries(content)))[choice % len(found)]
        container.pop(key) if value == "absent" else container.__setitem__(key, value)
        torch.save(content, path) if path.suffix == ".pt" else path.write_text(json.dumps(content))
        try:
            use()
        except um.UserError as error:
            assert path.parts[0] in str(error)

    check()


@pytest.mark.parametrize("column", range(4))
@pytest.mark.parametrize("value", [-1, 0, 2, 10**9])
def test_the_index_of_format_1_is_checked_without_checksums(tmp_path, column, value):
    store = shutil.copytree(STORED / "store", tmp_path / "store")
    index = np.load(store / "index.npy")
    index[7, column] = value
    np.save(store / "index.npy", index)
    with pytest.raises(um.UserError, match=r"index\.npy is damaged"):
        list(um.load_domain(store).read([7]))


@pytest.mark.parametrize("name", ["pixels.npy", "index.npy", "checksums.npy"])
@pytest.mark.parametrize("damage", [lambda whole: whole[:200], lambda whole: whole[:-1] + bytes([whole[-1] ^ 1]), None])
def test_preparing_again_repairs_a_store(work, name, damage):
    whole, path = contents(work / "store"), work / "store" / name
    path.write_bytes(damage(whole[path])) if damage else path.unlink()
    with pytest.raises(um.UserError, match="prepare it again"):
        read_store()
    um.prepare("data", "store")
    assert contents(work / "store") == whole


@pytest.mark.parametrize("state", ["format 1", "damaged"])
def test_an_unfinished_store_carries_on(work, state):
    domain, reads = um.load_domain("data"), []

    def read(numbers):
        reads.extend(numbers)
        if len(reads) == 50:
            raise KeyboardInterrupt
        return domain.read(numbers)

    with pytest.raises(KeyboardInterrupt):
        um.prepare(source := um.Domain("data", domain.classes, read), "new")
    if state == "format 1":
        plan = {
            key: value
            for key, value in json.loads(Path("new/unfinished.json").read_text()).items()
            if key != "bit_depth"
        }
        Path("new/unfinished.json").write_text(json.dumps(plan | {"format": 1}))
        Path("new/checksums.npy").unlink()
    else:
        Path("new/pixels.npy").write_bytes(Path("new/pixels.npy").read_bytes()[:999])
    um.prepare(source, "new")
    assert read_store("new") == read_store()
    assert len(reads) == 50 + 200  # a source with no files is read again, to know that it is the same


def test_results_as_an_editor_saves_them(work):
    path, expected = Path("results.txt"), load_results("results.txt")
    path.write_text(json.dumps(expected, sort_keys=True, indent=4), encoding="utf-8-sig", newline="\r\n")
    assert load_results(path) == expected
    path.write_text(json.dumps(expected).replace('"mokd"', '"ours"'))
    with pytest.raises(um.UserError, match="delete its checksum entry"):
        load_results(path)
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "checksum"})
    )
    assert "ours" in um.format_results(load_results(path))
