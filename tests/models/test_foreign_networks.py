"""Tiny random models of timm's and Hugging Face's vision families, against their own pipelines."""

import copy

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import url_models as um
from tests.helpers import assert_close
from tests.models.helpers import SMALL
from url_models.backbones.networks import with_synchronised_batch_norm
from url_models.methods.tuned import descent, finetune, lora, tuning

transformers = pytest.importorskip("transformers", reason="needs the huggingface extra")
pytestmark = pytest.mark.needs("transformers")
IMAGES = [Image.fromarray(pixels) for pixels in np.random.default_rng(0).integers(0, 256, (6, 50, 70, 3), np.uint8)]
LABELS = list("abcabc")
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT = LAYERS | {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 8, 8, 8], "depths": [1, 1, 1, 1]}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4}
TWO_TOWERS = {"text_config": LAYERS | {"vocab_size": 9}, "vision_config": VIT}
SQUARE, CROP = {"size": {"height": 32, "width": 32}}, {"crop_size": {"height": 32, "width": 32}}
SHORT_SIDE = {"size": {"shortest_edge": 32}}


def pooled(model, inputs):
    return getattr(model, "vision_model", model)(**inputs).pooler_output.flatten(1)


def image_features(model, inputs):
    found = model.get_image_features(**inputs)
    return getattr(found, "pooler_output", found)


def head_input(model, inputs):
    seen = []
    model.classifier.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    model(**inputs)
    return seen[0]


def unmasked_class_token(model, inputs):
    model.config.mask_ratio = 0.0  # the order of the patches is then all that is random, and attention ignores it
    return model.vit(**inputs).last_hidden_state[:, 0]


# The model's class, its configuration, its processor with options, and how its makers take an image's features.
HUB = {
    "vit": ("ViTForImageClassification", VIT, "ViT", SQUARE, head_input),
    "vit-pooler": ("ViTModel", VIT, "ViT", SQUARE, pooled),
    "mae": (
        "ViTMAEForPreTraining",
        VIT | {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1},
        "ViT",
        SQUARE,
        unmasked_class_token,
    ),
    "msn": ("ViTMSNForImageClassification", VIT, "ViT", SQUARE, head_input),
    "deit": ("DeiTForImageClassification", VIT, "DeiT", SQUARE | CROP, head_input),
    "beit": ("BeitForImageClassification", VIT, "Beit", SQUARE, head_input),
    "data2vec": ("Data2VecVisionForImageClassification", VIT, "Beit", SQUARE, head_input),
    "dinov2": ("Dinov2Model", VIT, "Bit", SHORT_SIDE | CROP, pooled),
    "dinov3": ("DINOv3ViTModel", VIT, "DINOv3ViT", SQUARE, pooled),
    "ijepa": ("IJepaModel", VIT, "ViT", SQUARE, lambda model, inputs: model(**inputs).last_hidden_state.mean(1)),
    "clip": ("CLIPModel", TWO_TOWERS, "CLIP", SHORT_SIDE | CROP, pooled),  # before the projection, as in its probes
    "siglip": ("SiglipModel", TWO_TOWERS, "Siglip", SQUARE, image_features),
    "siglip2": (
        "Siglip2Model",
        TWO_TOWERS | {"vision_config": LAYERS},
        "Siglip2",
        {"max_num_patches": 16},
        image_features,
    ),
    "swin": ("SwinForImageClassification", SWIN, "ViT", SQUARE, head_input),
    "swinv2": ("Swinv2ForImageClassification", SWIN, "ViT", SQUARE, head_input),
    "resnet": ("ResNetModel", STAGES | {"embedding_size": 8}, "ConvNext", SHORT_SIDE, pooled),
    "regnet": ("RegNetModel", STAGES | {"embedding_size": 8, "groups_width": 8}, "ConvNext", SHORT_SIDE, pooled),
    "bit": (
        "BitModel",
        STAGES | {"hidden_sizes": [32] * 4, "embedding_size": 8, "num_groups": 2},
        "Bit",
        SHORT_SIDE | CROP,
        pooled,
    ),
    "convnext": ("ConvNextForImageClassification", STAGES, "ConvNext", SHORT_SIDE, head_input),
    "mobilenet": (
        "MobileNetV2ForImageClassification",
        {"depth_multiplier": 0.1, "initializer_range": 0.4},
        "MobileNetV2",
        SHORT_SIDE | CROP,
        head_input,
    ),
    "poolformer": ("PoolFormerForImageClassification", STAGES, "PoolFormer", SHORT_SIDE | CROP, head_input),
    "segformer": (
        "SegformerForImageClassification",
        STAGES | {"num_attention_heads": [1] * 4},
        "Segformer",
        SQUARE,
        head_input,
    ),
    "cvt": (
        "CvtForImageClassification",
        {"embed_dim": [8, 8, 8], "num_heads": [1] * 3, "depth": [1, 2, 3]},
        "ConvNext",
        SHORT_SIDE,
        head_input,
    ),
}
TIMM = [
    *("test_resnet", "test_vit", "test_nfnet", "test_efficientnet", "test_convnext", "test_byobnet", "test_mambaout"),
    *("tf_mobilenetv3_small_minimal_100", "regnety_002", "resnetv2_18", "mobilevit_xxs", "poolformer_s12"),
    *("deit_tiny_distilled_patch16_224", "eva02_tiny_patch14_224", "swin_tiny_patch4_window7_224", "mixer_s32_224"),
]
QUICK = {"vit", "mae", "ijepa", "siglip2", "cvt", "bit", "test_vit", "test_nfnet"}


def families(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


def save_hub_model(family, folder, rename=str):
    name, configuration, processor_name, options, _ = HUB[family]
    if not hasattr(transformers, name):
        pytest.skip(f"this transformers has no {name}")
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**configuration)).eval()
    for weight in model.parameters():  # or a final norm that is left out would make no difference
        weight.data += 0.05 * torch.randn_like(weight)
    processor = getattr(transformers, f"{processor_name}ImageProcessor")(**options)
    processor.save_pretrained(folder)
    state = {new: tensor for key, tensor in model.state_dict().items() if (new := rename(key))}
    model.save_pretrained(folder, state_dict=None if rename is str else state)
    return model, processor


def check_every_use(backbone, expected, tmp_path, monkeypatch):
    """embed, fit, auto, tsa, finetune and lora."""
    assert_close(backbone.embed(IMAGES), expected, 1e-4)
    assert torch.equal(backbone.embed(IMAGES), backbone.embed(IMAGES))
    probabilities = um.FewShotClassifier(backbone, "ncc", resize="backbone").fit(IMAGES, LABELS).predict_proba(IMAGES)
    assert_close(probabilities, um.fit_head(expected, LABELS, "ncc").predict_proba(expected), 1e-3)

    default = um.FewShotClassifier(backbone).fit(IMAGES, LABELS)
    assert default.predict(IMAGES).tolist() == list(LABELS)

    embedders, start = [], descent.InPieces.__init__

    def recording(self, embed, sample):
        start(self, embed, sample)
        embedders.append(lambda: embed(sample).detach())

    def before_merging(*arguments):
        descent.descend(*arguments)
        trained.append(embedders[-1]())

    trained = []
    monkeypatch.setattr(descent.InPieces, "__init__", recording)
    for module in (tuning, finetune, lora):
        monkeypatch.setattr(module, "descend", before_merging)
    has_linear = any(isinstance(module, nn.Linear) for module in backbone.modules())
    has_3x3 = any(isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3) for module in backbone.modules())
    for method in ("finetune:steps=2:lr=1e-4", "tsa:steps=2", *["lora:steps=2:lr=0.003:amp=false"] * has_linear):
        try:
            um.FewShotClassifier(backbone, method, resize="backbone").fit(IMAGES, LABELS).save(tmp_path / "tuned.pt")
        except um.UserError as error:
            assert "3×3" in str(error) and (not has_3x3 or "MobileNetV2" in str(backbone))  # which pads by itself
            continue
        learned = um.FewShotClassifier.load(tmp_path / "tuned.pt", backbone)._fit
        tuned, scorer = learned.tuned, learned.scorer
        features = tuned.embed(IMAGES)
        if method.startswith("lora"):
            assert_close(nn.functional.normalize(features), trained[-1], 1e-3)
        else:
            assert_close(features if scorer.weight is None else features @ scorer.weight.T, trained[-1], 1e-3)
        assert not torch.equal(features, backbone.embed(IMAGES))


@pytest.mark.parametrize("family", families(HUB))
def test_hugging_face(family, folders, tmp_path, monkeypatch):
    model, processor = save_hub_model(family, tmp_path / "model")
    with torch.no_grad():
        expected = HUB[family][-1](model, processor(IMAGES, return_tensors="pt"))
    check_every_use(backbone := um.load_backbone(tmp_path / "model"), expected, tmp_path, monkeypatch)
    options = SMALL | {"backbone": backbone, "image_size": 32, "steps": 1, "val_episodes": 1, "lr": 0.001}
    if family == "siglip2":  # which takes patches
        with pytest.raises(um.UserError, match="does not take square RGB images"):
            um.train(folders[0], tmp_path / "run", **options)
    else:
        assert um.train(folders[0], tmp_path / "run", **options).width() == expected.shape[1]


@pytest.mark.parametrize(
    "family", families(["vit", "mae", "deit", "beit", "dinov2", "ijepa", "clip", "siglip", "swin"])
)
def test_hugging_face_at_another_size(family, tmp_path):
    model, processor = save_hub_model(family, tmp_path / "model")
    images = [image.resize((64, 64)) for image in IMAGES]
    inputs = processor(images, do_resize=False, do_center_crop=False, return_tensors="pt")
    inputs |= {} if family == "dinov2" else {"interpolate_pos_encoding": True}
    backbone = um.load_backbone(tmp_path / "model", image_size=64)
    assert_close(backbone.embed(images), HUB[family][-1](model, inputs).detach(), 1e-3)
    (fitted := um.FewShotClassifier(backbone, "ncc").fit(images, LABELS)).save(tmp_path / "one.pt", with_backbone=True)
    assert_close(um.load_classifier(tmp_path / "one.pt").predict_proba(IMAGES), fitted.predict_proba(IMAGES), 1e-5)


@pytest.mark.parametrize("name", families(TIMM))
def test_timm(name, folders, tmp_path, monkeypatch, capsys):
    create, model = timm.create_model, timm.create_model(name).eval()
    for weight in model.parameters():  # many blocks start switched off
        weight.data += 0.01 * torch.randn_like(weight)

    def downloaded(name, pretrained, **options):
        network = create(name, **options)
        assert not network.load_state_dict(model.state_dict(), strict=False).missing_keys
        return network

    with monkeypatch.context() as offline:
        offline.setattr(timm, "create_model", downloaded)
        backbone = um.load_backbone(f"timm/{name}")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        expected = model.forward_head(
            model.forward_features(torch.stack(list(map(transform, IMAGES)))), pre_logits=True
        )
    check_every_use(backbone, expected, tmp_path, monkeypatch)

    options = SMALL | {"backbone": f"timm/{name}", "image_size": 96, "batch_size": 4, "steps": 1, "val_episodes": 1}
    trained = um.train(folders[0], tmp_path / "run", **options, lr=0.001)
    assert "random weights" in capsys.readouterr().err
    assert_close(um.load_backbone(tmp_path / "run").embed(IMAGES), trained.embed(IMAGES), 1e-3)


def test_a_callers_timm_transformer_gets_the_size_that_it_was_built_for():
    network = timm.create_model("test_vit", img_size=48, num_classes=0)
    assert um.FewShotClassifier(network).backbone.preprocess([np.array(IMAGES[0])]).shape == (1, 3, 48, 48)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module."])
def test_weights_saved_from_within_a_wrapper(tmp_path, prefix):
    model, processor = save_hub_model("convnext", tmp_path, lambda key: prefix + key)
    assert_close(
        um.load_backbone(tmp_path).embed(IMAGES), head_input(model, processor(IMAGES, return_tensors="pt")), 1e-4
    )


@pytest.mark.parametrize(("family", "lost"), [("dinov2", "cls_token"), ("clip", "vision_model.post_layernorm")])
def test_missing_weights_are_refused(tmp_path, family, lost):
    save_hub_model(family, tmp_path, lambda key: None if lost in key else key)
    with pytest.raises(um.UserError, match=f"left random: .*{lost}"):
        um.load_backbone(tmp_path)


def test_a_classifier_of_format_1_keeps_its_pooling(tmp_path):
    model, processor = save_hub_model("ijepa", tmp_path / "model")
    first_tokens = model(**processor(IMAGES, return_tensors="pt")).last_hidden_state[:, 0].detach()
    head = um.fit_head(first_tokens, LABELS, "ncc")
    um.FewShotClassifier(tmp_path / "model", "ncc").fit(IMAGES, LABELS).save(path := tmp_path / "classifier.pt")
    new = torch.load(path)
    content = {key: new["backbones"][0][key] for key in ("checkpoint", "pretrained", "fingerprint", "probe")}
    content |= {"format": 1, "kind": "classifier", "method": new["method"], "tuned": None, "estimate": None}
    torch.save(content | {"classes": new["fitted"]["classes"], "scorer": head.scorer.state()}, path)
    for _ in range(2):  # and when it is saved again
        loaded = um.FewShotClassifier.load(path)
        assert_close(loaded.predict_proba(IMAGES), head.predict_proba(first_tokens), 1e-4)
        loaded.save(path)


def test_synchronised_batch_norm_computes_the_same():
    class Doubling(nn.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    network = nn.Sequential(Doubling(3), nn.BatchNorm2d(3), timm.create_model("test_efficientnet", num_classes=0))
    with pytest.warns(UserWarning, match="Doubling has its own forward"):
        converted = with_synchronised_batch_norm(copy.deepcopy(network))
    kinds = {
        type(module).__name__ for module in converted.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)
    }
    assert kinds == {"Doubling", "SyncBatchNorm", "SyncBatchNormAct"}
    assert_close(converted(images := torch.randn(4, 3, 32, 32)), network(images), 1e-5)


@pytest.mark.needs("transformers")
def test_a_students_weights_are_matched_by_name(folders, tmp_path):
    from safetensors.torch import load_file

    save_hub_model("vit", tmp_path / "hub")
    student = um.train(folders[0], tmp_path / "run", backbone=tmp_path / "hub", steps=1, batch_size=4, val_episodes=1)
    student.cpu().network.model.save_pretrained(tmp_path / "published")  # under the names that earlier releases used
    weights, content = load_file(tmp_path / "published/model.safetensors"), torch.load(tmp_path / "run/best.pt")
    content["network"] = {f"model.{name}": weights[name] for name in sorted(weights, reverse=True)}
    torch.save(content, tmp_path / "old.pt")
    assert torch.equal(um.load_backbone(tmp_path / "old.pt").embed(IMAGES), student.embed(IMAGES))
    content["network"] = {f"{name}_": tensor for name, tensor in student.network.state_dict().items()}
    torch.save(content, tmp_path / "old.pt")
    with pytest.raises(um.UserError, match="another network"):
        um.load_backbone(tmp_path / "old.pt")
