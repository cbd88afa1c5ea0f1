"""TextClassifier."""

import csv
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import url_models as um
from tests.models.stand_ins import use_bag_of_words
from url_models.classifier.labels.spelling import on_one_line

WORDS = {"money": "pay bill card fee bank", "post": "parcel late box van door", "=sum": "add total count tally plus"}


def sentences(count, seed=0):
    draws, labels = np.random.default_rng(seed), list(WORDS) * count
    noise = [" ".join(f"w{number}" for number in draws.integers(999, size=2)) for _ in labels]
    return [
        f"{' '.join(draws.permutation(WORDS[label].split())[:4])}, {own}"
        for label, own in zip(labels, noise, strict=True)
    ], labels


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    use_bag_of_words(monkeypatch)


def test_it_is_the_same_head_as_on_bare_features(offline):
    (texts, labels), (new, truth) = sentences(4), sentences(5, seed=1)
    model = um.TextClassifier().fit(pd.Series(texts), pd.Series(labels), unlabelled=new)
    rows, new_rows = (model._encoder.embed(own)[0].final for own in (texts, new))
    expected = um.FeatureClassifier().fit(rows, labels, unlabelled=new_rows)
    np.testing.assert_allclose(model.predict_proba(new), expected.predict_proba(new_rows), atol=1e-5)
    np.testing.assert_allclose(model.familiarity(new), expected.familiarity(new_rows), atol=1e-5)
    assert model.estimate_ == expected.estimate_ and model.score(new, truth) == 1
    assert model.predict(["nothing of the kind", texts[0]], unknown="other").tolist() == ["other", "money"]


def test_saving_keeps_the_texts_apart(offline):
    texts, labels = sentences(3)
    (model := um.TextClassifier(names=True).fit(texts, labels)).save("model.pt")
    pickled = pickle.dumps(model)
    assert texts[0].encode() not in Path("model.pt").read_bytes() + pickled
    assert b"url_models." not in pickled
    for restored in (pickle.loads(pickled), um.TextClassifier.load("model.pt")):
        np.testing.assert_array_equal(restored.predict_proba(texts), model.predict_proba(texts))
    assert restored.review().examples[0].name == texts[0]
    Path("model.pt.private").unlink()
    with pytest.warns(UserWarning, match="shown by number"):
        review = um.TextClassifier.load("model.pt").add([f" {texts[0]}\n"], ["post"]).remove(texts[1]).review()
    assert review.counts == [3, 2, 3] and review.save("review.html").exists()
    with pytest.raises(um.UserError, match="other weights"):
        um.TextClassifier.load("model.pt", "another/model")


def test_names_several_labels_and_long_texts(offline):
    assert um.TextClassifier.from_names(WORDS).predict(sentences(2)[0]).tolist() == sentences(2)[1]
    texts, labels = sentences(6)
    assert um.TextClassifier().fit(texts, labels).predict("pay " * 45 + "parcel box van " * 99) == "post"
    model = um.TextClassifier().fit(texts, [[label] * (label != "=sum") for label in labels])
    assert model.predict([WORDS["money"] + " " + WORDS["post"], WORDS["=sum"]]) == [["money", "post"], []]


@pytest.mark.parametrize(
    "text",
    [
        'text,label\n"a, b",x\né,y\nc,x\n',
        "\ufeffLabel;Text;;\r\nx;a, b;;\r\n;;;\r\ny;e\u0301;;\r\nx;c;;",
        'Tickets, May\n\nid\tmessage\tintent\n1\t"a,\nb"\tx\n2\té \ty\n3\tc\tx\n4\tc\tx\n',
        'Exported:,2 May\ntext,label\n"a, b",x\né,y\nc,x\n',
        '"text";"label"\n"a, b";"x"\n"é";"y"\n"c";"x"',
        ',text,label\n0,"a, b",x\n1,é,y\n2,c,x\n',
    ],
)
def test_tables_as_spreadsheets_save_them(offline, text):
    Path("table.csv").write_bytes(text.encode())
    found = um.TextClassifier().fit("table.csv").review().examples
    assert [(on_one_line(example.name), example.label) for example in found] == [("a, b", "x"), ("é", "y"), ("c", "x")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Satz,Thema\na,x\nb,y\nc,x\n", "Head two of them text and label"),
        ("x,a\ny,b\nx,c\n", "Head two of them"),
        ("id,body,kind\n1,a,b\n2,text,class\n3,c,d\n", "Head two of them"),
        ("text,label,Label\na,x,y\n", "two columns headed label"),
        ('text\tlabel\n"a\tx\n"b\nc"\ty\n', "Line 3 .* stray quotation mark"),
        ("text,label\na,x\n ,y\n", "text on line 3 of table.csv is empty"),
        ("text,label\na, b,x\n", "Line 2 .* more cells"),
        ('text,label\n"a,x\nb,y\n"c",x\n', "stray quotation mark"),
        ("text,label\na,x\na,y\n", "Line 3 .* after 'x'"),
    ],
)
def test_bad_tables(offline, text, message):
    Path("table.csv").write_text(text)
    with pytest.raises(um.UserError, match=message):
        um.TextClassifier().fit("table.csv")


def test_bad_texts_and_a_missing_extra(offline, monkeypatch):
    model = um.TextClassifier().fit(*sentences(1))
    for texts, message in [
        (["a", " \u200b"], "Text 1 is empty"),
        ("", "Text 0 is empty"),
        (["a", float("nan")], "not a string, but float"),
        ("a" * 100_001, "limit is 100,000"),
        (pd.DataFrame({"text": ["a"]}), "one column"),
        (Path("nowhere.txt"), "not a file"),
    ]:
        with pytest.raises(um.UserError, match=message):
            model.predict(texts)
    with pytest.raises(um.UserError, match="only with backbones of images"):
        um.TextClassifier(method="tsa")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(um.UserError, match=r"pip install '\.\[text\]'"):
        um.TextClassifier()


def test_no_output_replaces_one_of_several_files_of_texts(offline):
    Path("new.txt").write_text("late parcel van")
    with pytest.raises(um.UserError, match="is an input"):
        um.TextClassifier().fit(*sentences(1)).review([Path("new.txt")]).save("new.txt")
    with pytest.raises(um.UserError, match="is an input"):
        um.TextClassifier().fit(*sentences(1), unlabelled=[Path("new.txt")]).save("new.txt")


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("plain.tsv", 'id\ttext\n1\t"free trial\n2\tno box\n3\tit is 27"\n', ['"free trial', "no box", 'it is 27"']),
        ("plain.tsv", 'text\tid\n"Late" again\t1\nno box\t2\n', ['"Late" again', "no box"]),
        ("excel.tsv", 'id\ttext\r\n1\t"it is 27"""\r\n2\t"no\nbox"\r\n', ['it is 27"', "no\nbox"]),
        ("one.csv", 'text\r\nlate, again\r\n"no; box"\r\ntext\r\n', ["late, again", "no; box", "text"]),
        ("titled.csv", "Inbox\n\nText\nno box\n", ["no box"]),
        ("titled.csv", "Inbox,,\nid,message,channel\n1,no box,text\n", ["no box"]),
        ("cell.csv", "id,body,channel\n1,no box,text\n2,late,email\n", "no column headed text"),
        ("cell.csv", "body\ntext\nlate\n", "no column headed text"),
        ("one.tsv", 'text\n"free trial\nno box\nit is 27"\n', "stray quotation mark"),
    ],
)
def test_files_of_texts_lose_no_row(offline, name, content, texts):
    Path(name).write_bytes(content.encode())
    model = um.TextClassifier().fit(*sentences(2))
    if isinstance(texts, str):
        with pytest.raises(um.UserError, match=texts):
            model.predict(Path(name))
    else:
        assert sorted(example.name for example in model.review(name).to_label) == sorted(texts)


def test_the_verbs_take_their_own_keyword_and_either_kind_loads(offline):
    texts, labels = sentences(3)
    model = um.TextClassifier().fit(texts=texts, labels=labels)
    model.save("model.pt")
    loaded = um.load_classifier("model.pt")
    assert (loaded.noun, loaded.labels_.tolist()) == ("text", labels)
    assert loaded.predict(texts=texts).tolist() == labels and loaded.measure(texts, labels).tested == 9


def test_the_commands(offline, command):
    pd.DataFrame(dict(zip(("text", "label"), sentences(3), strict=True))).to_csv("table.csv", index=False)
    Path("new.txt").write_text("=pay bill card\n\nlate parcel van\n")
    assert "holds texts" in command("fit", "table.csv", "--out", "model.pt", fails=True)
    assert "9 texts and 2 unlabelled" in command(
        "fit", "table.csv", "--text", "--unlabelled", "new.txt", "--out", "model.pt"
    )
    command("predict", "model.pt", "new.txt")
    rows = [(row["text"], row["label"]) for row in csv.DictReader(Path("predictions.csv").read_text().splitlines())]
    assert rows == [("'=pay bill card", "money"), ("late parcel van", "post")]
    assert "To label next: 2" in command("review", "model.pt", "--unlabelled", "new.txt")
    assert "11 examples" in command("add", "model.pt", "predictions.csv", "--out", "model.pt")
    assert "9 examples" in command("remove", "model.pt", "new.txt", "--out", "less.pt")
    assert "Accuracy: 100.0%" in command("score", "less.pt", "predictions.csv")
    for arguments, message in [
        (("export", "model.pt", "--out", "model.onnx"), "can't hold its tokenizer"),
        (("predict", "model.pt", "new.txt", "--copy-to", "sorted"), "Only images"),
        (("predict", "model.pt", "new.txt", "--out", "new.txt"), "is an input"),
        (("review", "model.pt", "--unlabelled", "new.txt", "--out", "new.txt"), "is an input"),
        (("fit", "table.csv", "--text", "--out", "table.csv"), "is an input"),
        (("fit", "table.csv", "--text", "--resize", "pad", "--out", "x.pt"), "only for images"),
    ]:
        assert message in command(*arguments, fails=True)


@pytest.mark.slow
@pytest.mark.needs("sentence_transformers")
def test_the_default_model(tmp_path):
    model = um.TextClassifier().fit(["I was charged twice", "My parcel is late"], ["billing", "delivery"])
    model.save(tmp_path / "model.pt")
    new = ["Please refund the payment", "The courier never came", "Hello. " * 150 + "The courier never came. " * 200]
    assert um.TextClassifier.load(tmp_path / "model.pt").predict(new).tolist() == ["billing", "delivery", "delivery"]
    assert um.TextClassifier.from_names(["sport", "cooking"]).predict("Simmer the onions in butter") == "cooking"
