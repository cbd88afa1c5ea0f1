"""A label means the same from a folder, a table, Python and `predict`'s own CSV."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import url_models as um
from tests.models.helpers import write_classes
from url_models.classifier.labels.spelling import clean


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return sorted(write_classes(Path("photos"), {"a": 3, "b": 3}).rglob("*.png"))


@pytest.fixture
def model(teachers):
    return um.FewShotClassifier(teachers[0], "ncc")


def table(files, labels):
    pandas.DataFrame({"path": files, "label": labels}).to_csv("table.csv", index=False)
    return "table.csv"


def test_a_round_trip_makes_no_new_class_or_example(model, files):
    texts = st.text(st.characters(exclude_categories=["Cc"]), min_size=1).filter(clean)
    kinds = (
        texts,
        st.sampled_from(["01", "1", "A", "a", "NA", "=1", "-2", "é", "'x"]),
        st.integers(-9, 9),
        st.booleans(),
    )

    @settings(max_examples=25)
    @given(st.one_of(st.lists(kind, min_size=2, max_size=2, unique_by=lambda one: clean(str(one))) for kind in kinds))
    def check(pair):
        classes = model.fit(files, [pair[0]] * 3 + [pair[1]] * 3, literal_labels=True).classes_.tolist()
        um.write_predictions(model, ["photos"], "found.csv")
        assert model.add("found.csv").classes_.tolist() == classes and model.review().counts == [3, 3]

    check()


def test_spaces_and_unicode_forms_make_no_difference(model, files):
    labels = ["pêche", "pe\u0302che ", "\xa0pêche", "a b", "a\xa0b", "a  b\u200b"]
    assert (
        model.fit(files, labels).classes_.tolist()
        == model.fit(table(files, labels)).classes_.tolist()
        == ["a b", "pêche"]
    )
    Path("photos/a").rename("photos/pe\u0302che "), Path("photos/b").rename("photos/ a b")
    assert model.add("photos").classes_.tolist() == ["a b", "pêche"] and model.score("photos") == 1
    assert um.FeatureClassifier().fit(np.eye(6), labels).classes_.tolist() == ["a b", "pêche"]
    assert um.fit_head(np.eye(2), ["a ", "b "]).predict(np.eye(2)).tolist() == ["a ", "b "]  # as the caller has them


@pytest.mark.parametrize("pair", [("a", "A"), ("1", "01"), ("1", "1.0"), ("cat", "NA"), ("cat", "#N/A")])
def test_what_a_spreadsheet_may_have_changed_is_refused_by_name(model, files, pair):
    with pytest.raises(um.UserError, match=f"'{pair[1]}'.*--literal-labels"):
        model.fit(table(files, 3 * pair))
    assert set(model.fit("table.csv", literal_labels=True).classes_) == set(pair)
    with pytest.raises(um.UserError, match=f"'{pair[1]}'.*--literal-labels"):
        model.fit(files, [pair[0], "other"] * 3).add(table(files[:1], pair[1:]))


@pytest.mark.parametrize("form", [list, pandas.Series, np.array])
@pytest.mark.parametrize("missing", [None, np.nan, pandas.NA, "", " "])
def test_a_missing_label_is_never_a_class(model, files, missing, form):
    labels = form(["cat", "dog", missing] * 2)
    fits = [lambda: model.fit(files, labels)]
    if "nan" not in list(map(str, labels)) or form is not np.array:  # where NumPy has made it a text already
        fits += [lambda: um.FeatureClassifier().fit(np.eye(6), labels), lambda: um.fit_head(np.eye(6), labels)]
    for fit in fits:
        with pytest.raises(um.UserError, match="missing"):
            fit()


def test_an_image_added_again_takes_its_new_label(model, files):
    model.fit(files, list("babbbb")).add([files[0].read_bytes(), files[2]], ["a", "a"])
    assert model.review().counts == [3, 3] and model.predict(files).tolist() == list("aaabbb")
    with pytest.warns(UserWarning, match="fitted on 6 of these 7"):
        model.score([*files, np.zeros((9, 9, 3), np.uint8)], list("aaabbbb"))
