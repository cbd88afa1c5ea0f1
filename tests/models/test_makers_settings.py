"""Models of text, and cameras' files, are used as their makers say."""

import io
import json
import socket
import string
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import url_models as um
from url_models.backbones.hub import offline_if_unreachable
from url_models.data.colour import from_code_points
from url_models.data.images import read_image


@pytest.fixture
def english(tmp_path):
    """A small, random sentence-transformers model that reads 48 tokens, of one letter each, after a prompt of 20."""
    import transformers
    from sentence_transformers import SentenceTransformer

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation]
    pieces += [start + letter for start in ("", "##") for letter in string.ascii_lowercase + string.digits]
    transformers.BertTokenizer(vocab={piece: at for at, piece in enumerate(pieces)}).save_pretrained(tmp_path / "bert")
    config = transformers.BertConfig(vocab_size=len(pieces), hidden_size=24, num_hidden_layers=1)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    network = SentenceTransformer(str(tmp_path / "bert"), prompts={"query": "a " * 20}, default_prompt_name="query")
    network.max_seq_length = 48
    network.save(str(tmp_path / "model"))
    return um.TextClassifier(tmp_path / "model").fit(["charged twice", "late parcel"], ["billing", "delivery"])


@pytest.mark.needs("sentence_transformers")
def test_a_text_of_unknown_words_is_refused(english):
    assert len(english.predict(["café 👍", "👍", "ขอคืนเงิน please"])) == 3
    with pytest.raises(um.UserError, match="paraphrase-multilingual"):
        english.predict(["ขอคืนเงิน 12!"])


@pytest.mark.needs("sentence_transformers")
def test_a_prompt_cuts_off_no_text(english):
    first, second = english._encoder.embed(["abcdefghij" * 3 + end for end in "xy"])[0].final
    assert not torch.equal(first, second)


@pytest.mark.needs("sentence_transformers")
def test_a_changed_prompt_is_noticed(english, tmp_path):
    english.save(tmp_path / "saved.pt")
    um.load_classifier(tmp_path / "saved.pt")
    settings = tmp_path / "model/config_sentence_transformers.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"default_prompt_name": None}))
    with pytest.raises(um.UserError, match="another pooling, prompt or tokenizer"):
        um.load_classifier(tmp_path / "saved.pt")


def test_a_hub_that_refuses_is_not_asked_again(monkeypatch):
    from huggingface_hub import constants

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        with offline_if_unreachable("some/model"):
            assert constants.HF_HUB_OFFLINE
    assert not constants.HF_HUB_OFFLINE


def test_hyphens_part_a_names_words():
    from types import SimpleNamespace

    from url_models.backbones.text_side import _tokens

    class Tokenizer:
        model_max_length = 64

        def __call__(self, text, **options):
            return SimpleNamespace(input_ids=text)

    model = SimpleNamespace(config=SimpleNamespace(text_config=SimpleNamespace(max_position_embeddings=64)))
    assert _tokens(model, Tokenizer(), ["Red-bell/pepper"]).input_ids[0] == "red bell pepper"


def test_display_p3_code_points_are_applied():
    points = dict(
        zip(
            ("red", "green", "blue", "white"), [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06), (0.3127, 0.329)], strict=True
        )
    )
    nclx = {f"color_primary_{name}_{axis}": point[at] for name, point in points.items() for at, axis in enumerate("xy")}
    image = Image.new("RGB", (2, 2), (234, 51, 35))  # sRGB's red, as CSS Color 4 converts it
    found = from_code_points(image, nclx | {"color_primaries": 12, "transfer_characteristics": 13})
    assert np.abs(np.array(found, int) - (255, 0, 0)).max() <= 3


@pytest.mark.needs("pillow_heif")
def test_a_cameras_hif_is_found_and_hdr_is_refused(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.new("RGB", (64, 64), "red").save(tmp_path / name / "DSC1.HIF", "HEIF")
    assert len(um.FewShotClassifier.read_examples(tmp_path)[0]) == 2
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "HEIF", color_primaries=9, transfer_characteristics=16)
    with pytest.raises(um.UserError, match="HDR"):
        read_image(file.getvalue())


def test_without_the_extra_heic_names_it(monkeypatch):
    Image.init()
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    with pytest.raises(um.UserError, match=r"\.\[heic\]"):
        read_image(Path(__file__).with_name("on-its-side.heic"))
