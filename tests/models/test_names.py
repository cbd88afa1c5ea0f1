"""The classes' names as evidence."""

import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import url_models as um
from tests.helpers import assert_close
from tests.models.helpers import write_classes
from tests.models.stand_ins import use_text_side
from url_models.methods.auto import Auto
from url_models.methods.auto.names import NameLogits, WithNames


def world(shots, classes=8):
    """Names that are as good as a few examples, a support set, and 40 queries of each class."""
    centres, labels = torch.randn(classes, 256), torch.arange(classes * (shots + 40)) % classes
    rows, count = centres[labels] + 3.5 * torch.randn(len(labels), 256), classes * shots
    names = NameLogits(40 * functional.normalize(centres + 1.5 * torch.randn(classes, 256)), None)
    return names, um.Task(rows[:count], labels[:count], classes), rows[count:], labels[count:]


def accuracy_and_confidence(scorer, query, truth):
    confidence, predicted = scorer(query).softmax(1).max(1)
    return np.array([(predicted == truth).float().mean(), confidence.mean()])


@pytest.mark.parametrize("shots", [1, 2, 5])
def test_good_names_help_and_bad_ones_cost_under_a_point(shots):
    found = []
    for _ in range(10):
        names, task, query, truth = world(shots)
        shuffled, meaningless = names.vectors.roll(1, 0), 40 * functional.normalize(torch.randn(8, 256))
        methods = [
            Auto(),
            *(WithNames(NameLogits(vectors, None)) for vectors in (names.vectors, shuffled, meaningless)),
        ]
        found.append([accuracy_and_confidence(method.fit(task), query, truth) for method in methods])
    without, good, *bad = np.mean(found, 0)
    assert good[0] > without[0] + 0.05 and all(accuracy > without[0] - 0.01 for accuracy, _ in bad)
    assert abs(good[1] - good[0]) < 0.12


@pytest.mark.parametrize("shown", [0, 1, 2, 7])
def test_classes_with_no_example_are_predicted_too(shown):
    names, task, query, truth = world(3)
    scorer = WithNames(names).fit(task.rows(task.labels >= 8 - shown))
    recalls = (scorer(query).argmax(1) == truth).float().view(-1, 8).mean(0)
    assert recalls.min() > 0.5 and recalls.mean() > (names(query).argmax(1) == truth).float().mean() - 0.03


def test_examples_overrule_a_name_that_fails_them():
    centres, truth = torch.randn(4, 256), torch.arange(160) % 4
    centres[3] = centres[0] + torch.randn(256)  # so the names take class 3 for class 0
    rows = centres[truth] + 0.7 * torch.randn(160, 256)
    names = NameLogits(40 * functional.normalize(torch.cat([centres[:3], torch.randn(1, 256)])), None)
    scorer = WithNames(names).fit(um.Task(rows[:16], truth[:16], 4).rows(truth[:16] >= 2))
    assert (names(rows).argmax(1) != 3).all() and (scorer(rows).argmax(1) == truth).float().mean() > 0.95


def test_unlabelled_rows_help_with_no_example_and_add_no_confidence():
    centres, truth = torch.randn(6, 64), torch.arange(360) % 6
    rows = centres[truth] + 1.2 * torch.randn(360, 64)
    method = WithNames(NameLogits(20 * functional.normalize(centres + 2.5 * torch.randn(6, 64)), None))
    task = um.Task(rows[:0], truth[:0], 6)
    alone, helped = (method.fit(task._replace(unlabelled=more))(rows[180:]).softmax(1) for more in (None, rows[:180]))
    assert (helped.argmax(1) == truth[180:]).sum() > (alone.argmax(1) == truth[180:]).sum() + 10
    assert (helped.amax(1) <= alone.amax(1) + 1e-5).all()


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Three classes in support/, and a text side that knows them and a fourth, which is in more/."""
    monkeypatch.chdir(tmp_path)
    write_classes(Path("support"), {"red_ant": 5, "bee": 5, "cow": 5, "doe": 5})
    pictures = {
        folder.name.replace("_", " "): Image.open(folder / "04.png").copy() for folder in Path("support").iterdir()
    }
    shutil.move("support/doe", "more/doe")
    return use_text_side(monkeypatch, pictures | {"a deer": pictures["doe"]})


def test_from_names_to_examples(teachers, read):
    model = um.FewShotClassifier.from_names({"red_ant": None, "bee": None, "x": "a deer"}, backbone=teachers[0])
    assert model.predict(["more/doe/04.png", "support/bee/04.png"]).tolist() == ["x", "bee"] and model.estimate_ is None
    with pytest.raises(um.UserError, match="Names alone can't tell"):
        model.predict("more", unknown="other")
    review = model.review("support")
    assert review.counts == [0, 0, 0] and len(review.to_label) == 15 and review.save("review.html").exists()

    model.save("model.pt")
    for restored in (um.FewShotClassifier.load("model.pt"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(restored.predict_proba("support"), model.predict_proba("support"), atol=1e-6)
        assert restored.add("support/bee/00.png", ["bee"]).predict("support/bee/00.png") == "bee"
    assert read == ["bee", "red ant", "a deer"]

    restored.add("support")
    assert read[3:] == ["cow"] and restored.estimate_.tested == 15 and restored.review().counts == [5, 5, 5, 0]
    assert restored.predict("more/doe/04.png", unknown="other") == "x"
    expected = um.FewShotClassifier(teachers[0], names={"x": "a deer"}).fit("support")
    np.testing.assert_allclose(restored.predict_proba("more"), expected.predict_proba("more"), atol=1e-3)
    # A class that was given by name outlives its examples, and one that came with them doesn't.
    assert restored.remove(["support/bee", "support/cow"]).classes_.tolist() == ["bee", "red_ant", "x"]
    assert restored.remove(classes=["x"]).classes_.tolist() == ["bee", "red_ant"]


@pytest.mark.slow
def test_an_export_has_the_names(teachers, read):
    model = um.FewShotClassifier(teachers[0], names=["doe"]).fit("support", unlabelled="more")
    pixels = np.stack([Image.open(file) for file in sorted(Path().glob("*/*/00.png"))])
    probabilities, familiarity = torch.export.load(model.export("model.pt2")).module()(torch.from_numpy(pixels))
    assert_close(probabilities, model.predict_proba(pixels), 1e-3)
    assert_close(familiarity, model.familiarity(pixels), 1e-3)


def test_the_commands(teachers, read, command):
    common = "--backbone", teachers[0], "--out", "model.pt"
    assert "can't be estimated" in command("fit", "--class", "bee", "--class", "x=a deer", *common)
    assert "Known only by name, and so not tested: x" in command("add", "model.pt", "support", "--out", "model.pt")
    assert "3 classes on their names, with 15 images" in command("fit", "support", "--names", *common)
    for arguments, message in [
        ((), "name the classes with --class"),
        (("--class", "bee"), "at least 2"),
        (("--class", "bee", "--class", "bee"), "'bee' is named twice"),
        (("--class", "bee", "--class", "cow="), "empty name or description"),
        (("support", "--names", "--method", "mokd"), "Names need the method auto or whitened"),
        (("support", "--names", "--multi-label"), "Give no names"),
    ]:
        assert message in command("fit", *arguments, *common, fails=True)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a", "b", "a "], "'a' is named twice"),
        (["a", " "], "empty name"),
        (["a", "_"], "empty name"),
        (["a", None], "empty name"),
        ({"a": 3, "b": "c"}, "must be text"),
        ("apple", "a list of classes"),
        (["a", 1], "mix text and numbers"),
        (["a b", "a_b"], "reads the names of 'a b' and 'a_b' as the same"),
        ({"a": "pear", "b": "pear"}, "as the same"),
        (["a"], "at least 2 classes"),
        ([], "at least 2 classes"),
    ],
)
def test_bad_names(teachers, read, names, message):
    with pytest.raises(um.UserError, match=message):
        um.FewShotClassifier.from_names(names, backbone=teachers[0])


def test_a_backbone_with_no_text_side_and_a_missing_extra(teachers, monkeypatch):
    with pytest.raises(um.UserError, match="has no text side"):
        um.FewShotClassifier(teachers[0], names=True)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(um.UserError, match=r"pip install '\.\[huggingface\]'"):
        um.FewShotClassifier.from_names(["a", "b"])


def two_towers(family, folder):
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate("? pad a photo of . ant bee cow".split())}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="pad")
    layers = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    config = getattr(transformers, f"{family}Config")(
        text_config=layers | {"vocab_size": 9, "max_position_embeddings": 8, "eos_token_id": 2},
        vision_config=layers | {"image_size": 32, "patch_size": 8},
        projection_dim=12,
    )
    model = getattr(transformers, f"{family}Model")(config).eval()
    model.logit_scale.data.fill_(3)
    sizes = {"size": {"height": 32, "width": 32}, "crop_size": {"height": 32, "width": 32}}
    processor = getattr(transformers, f"{family}ImageProcessor")(**sizes)
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return model, tokenizer, processor


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_against_the_models_own_features(family, tmp_path, teachers):
    model, tokenizer, processor = two_towers(family, folder := tmp_path / "model")
    images, names = list(np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)), ["Ant", "bee", "cow"]
    prompts = [prompt for name in ("ant", "bee", "cow") for prompt in (name, f"a photo of a {name}.")]
    tokens = tokenizer(prompts, padding="max_length", max_length=8, return_tensors="pt")
    found = model(tokens.input_ids, processor(images, return_tensors="pt").pixel_values, tokens.attention_mask)
    texts = functional.normalize(found.text_embeds.view(3, 2, -1).mean(1))
    expected = (0.9 * np.exp(3) * found.image_embeds @ texts.T).softmax(1)
    for backbone in (folder, [folder, teachers[0]]):
        assert_close(um.FewShotClassifier.from_names(names, backbone=backbone).predict_proba(images), expected, 1e-3)
    for bad, message in [(["ant", "ant bee cow ant"], "limit of 8 tokens"), (["梨", "桃"], "as the same")]:
        with pytest.raises(um.UserError, match=message):
            um.FewShotClassifier.from_names(bad, backbone=folder)

    um.FewShotClassifier.from_names(names, backbone=folder).save(tmp_path / "model.pt", with_backbone=True)
    shutil.rmtree(folder)
    assert_close(um.FewShotClassifier.load(tmp_path / "model.pt").predict_proba(images), expected, 1e-3)
    model.vision_model.config.save_pretrained(folder)
    model.vision_model.save_pretrained(folder)
    processor.save_pretrained(folder)
    with pytest.raises(um.UserError, match="has no text side"):
        um.FewShotClassifier(folder, names=True)


def test_one_example_leaves_a_sibling_to_its_name():
    kinds = torch.eye(16)
    pear, rows = 3 * kinds[0], lambda kind: pear + kind + 0.1 * torch.randn(20, 16)
    names = NameLogits(16 * functional.normalize(pear + kinds[1:3]), None)
    scorer = WithNames(names).fit(um.Task(rows(kinds[1])[:1], torch.tensor([0]), 2))
    assert (scorer(rows(kinds[1])).argmax(1) == 0).all() and scorer(rows(kinds[2])).argmax(1).sum() >= 17
