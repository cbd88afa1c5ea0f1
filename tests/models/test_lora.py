"""`lora`, its views, and `finetune` with them."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import url_models as um
from tests.helpers import assert_close
from tests.models.helpers import class_images
from url_models.data.preprocessing import Preprocessing
from url_models.methods.fitting import tune_copy
from url_models.methods.parsing import as_method
from url_models.methods.tuned import descent, distortions
from url_models.methods.tuned.distortions import Distortions

COLOURS = ((2.0, 0.0, 0.0, 0.1), (0.0, 0.0, 3.0, -0.2), (0.0, 1.5, 0.0, 0.3))  # two channels change places
LABELS = torch.tensor([0, 1, 1, 2, 2, 2, 2])


class Mixed(nn.Module):
    """A layer that is called, one whose weight is only read, two that share one, and torch's own attention."""

    def __init__(self):
        super().__init__()
        self.patches, self.read = nn.Conv2d(3, 8, 4, 4), nn.Linear(8, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight

    def forward(self, images):
        tokens = functional.linear(self.patches(images).flatten(2).mT, self.read.weight)
        return self.second(self.first(self.block(tokens)).tanh()).flatten(1)


def images(count):
    return list(class_images(np.random.default_rng(0), count))


@pytest.mark.parametrize("budget", [1 << 30, 20_000, 1])
def test_it_equals_a_plain_statement_of_it_in_any_pieces(monkeypatch, budget):
    monkeypatch.setattr(descent, "activation_budget", lambda device: budget)
    backbone, support = um.Backbone(Mixed().eval(), Preprocessing(12)), images(7)
    tuned, scorer = tune_copy(as_method("lora:steps=6:lr=0.01:rank=2:amp=false"), backbone, support, LABELS, 3)

    draws, batch = torch.Generator().manual_seed(0), backbone.preprocess(support)
    weights = {name: weight.detach() for name, weight in backbone.named_parameters() if weight.ndim == 2}
    downs = {name: torch.randn(2, w.shape[1], generator=draws) / w.shape[1] ** 0.5 for name, w in weights.items()}
    ups = {name: torch.zeros(len(weight), 2) for name, weight in weights.items()}
    optimiser = torch.optim.Adam([factor.requires_grad_() for factor in (*downs.values(), *ups.values())])

    def embed(batch):
        return torch.func.functional_call(
            backbone, {key: w + ups[key] @ downs[key] for key, w in weights.items()}, batch
        )

    views, before = Distortions(backbone.preprocess, batch), functional.normalize(embed(batch)).detach()
    for step in range(6):
        rows, loss = functional.normalize(embed(views())), 0
        for row, label in enumerate(LABELS):
            others = torch.cat([rows[:row], before[row : row + 1], rows[row + 1 :]])
            centroids = torch.stack([others[own == LABELS].mean(0) for own in range(3)])
            loss += functional.cross_entropy(10 * functional.cosine_similarity(rows[row], centroids), label) / 7
        optimiser.param_groups[0]["lr"], before = 0.01 * min((step + 1) / 3, 1, 2 * (1 - step / 6)), rows.detach()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    expected = embed(batch).detach()
    assert len(weights) == len(tuned.adapters) == 6
    assert torch.dist(expected, backbone.embed(support)) > 0.05 * expected.norm()
    assert_close(tuned.embed(support), expected, 1e-3)
    assert_close(scorer(expected), um.fit_head(expected, LABELS, "whitened").logits(expected), 1e-2)


def test_pieces_stay_within_the_budget(monkeypatch):
    monkeypatch.setattr(descent, "activation_budget", lambda device: 4500)
    weight, sizes = torch.ones(100, requires_grad=True), []

    def embed(rows):  # keeps two rows of 400 bytes for each
        sizes.append(len(rows))
        return (rows * weight).tanh()

    descent.InPieces(embed, rows := torch.randn(23, 100))(rows).sum().backward()
    assert max(sizes) == 5
    assert_close(weight.grad, (rows * (1 - rows.tanh() ** 2)).sum(0), 1e-5)


def test_views_are_those_of_the_picture_whatever_the_networks_colours():
    plain, recoloured, support = Preprocessing(12), Preprocessing(12, colours=COLOURS), images(50)
    state = torch.get_rng_state()
    ours, theirs = Distortions(plain, plain(support)), Distortions(recoloured, recoloured(support))
    assert_close(theirs(), recoloured.recoloured(first := ours()), 1e-5)
    assert first.abs().max() <= 1 and not torch.equal(first, ours())
    assert torch.equal(state, torch.get_rng_state())


def test_views_move_and_brighten_by_the_stated_amounts(monkeypatch):
    grey = Distortions(Preprocessing(8), torch.zeros(2000, 3, 8, 8))()
    assert 0.39 < grey.abs().max() <= 0.4  # a fifth of the range
    monkeypatch.setattr(distortions, "_jittered", lambda views, *draws: views)
    ramp = ((torch.arange(64) + 0.5) / 32 - 1).expand(2000, 3, 64, 64)  # each pixel's own coordinate
    left, right = Distortions(Preprocessing(64), ramp)()[:, 0, 32, 31:33].T
    assert 0.49 < ((left + right) / 2).abs().max() <= 0.5  # a quarter of the side
    assert 0.24 < (32 * (right - left) - 1).abs().max() <= 0.2501  # and never flipped


def test_finetune_with_views_classifies_them_by_the_plain_centroids():
    backbone, support = um.Backbone(Mixed().eval(), Preprocessing(12)), images(7)
    tuned, _ = tune_copy(as_method("finetune:views=true:steps=3:lr=0.001"), backbone, support, LABELS, 3)
    own, batch = copy.deepcopy(backbone), backbone.preprocess(support)
    optimiser, views = torch.optim.Adam(own.parameters(), 0.001), Distortions(backbone.preprocess, batch)
    for _ in range(3):
        centroids = torch.stack([own(batch)[label == LABELS].mean(0) for label in range(3)])
        optimiser.zero_grad()
        logits = 10 * functional.normalize(own(views())) @ functional.normalize(centroids).T
        functional.cross_entropy(logits, LABELS).backward()
        optimiser.step()
    assert_close(tuned.embed(support), own.embed(support), 1e-3)


def test_a_file_holds_only_the_adapters_and_a_module_has_them_merged(tmp_path):
    backbone, support = um.Backbone(Mixed().eval(), Preprocessing(12)), images(7)
    before = copy.deepcopy(backbone.state_dict())
    model = um.FewShotClassifier(backbone, "lora", steps=4, lr=0.01, rank=2, device="cpu").fit(support, LABELS)
    model.save(path := tmp_path / "model.pt")
    content, expected = torch.load(path), model.predict_proba(support)
    assert content["tuned"] is None and {len(adapter) for adapter in content["adapters"].values()} == {2}
    assert all(torch.equal(before[name], weight) for name, weight in backbone.state_dict().items())

    reordered = copy.deepcopy(backbone)  # as a new version of its library might
    reordered.network._modules = dict(reversed(reordered.network._modules.items()))
    um.FewShotClassifier.load(path, reordered).save(path)
    for again in (um.FewShotClassifier.load(path, backbone), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(again.predict_proba(support), expected, atol=1e-6)
    merged = um.FewShotClassifier(backbone, "lora:steps=4:lr=0.01", resize="squash").fit(support, LABELS)
    module = merged.to_module()
    assert_close(module(torch.from_numpy(np.stack(support)))[0], merged.predict_proba(support), 1e-3)
    assert module.rows.embedder.backbones[0].state_dict().keys() == before.keys()


def test_each_episode_starts_afresh(folders):
    backbone = um.Backbone(Mixed().eval(), Preprocessing(12))
    methods = {
        "whitened": "whitened",
        "idle": "lora:steps=0",
        "one": "lora:steps=2:lr=0.03",
        "two": "lora:steps=2:lr=0.03",
    }
    found = um.evaluate(backbone, folders[0], methods, episodes=3, ways=5, shots=2)["domains"]["alpha"]
    assert (
        found["whitened"]["episodes"]
        == found["idle"]["episodes"]
        != found["one"]["episodes"]
        == found["two"]["episodes"]
    )


def test_what_cannot_be_tuned_is_refused(teachers):
    backbone = um.Backbone(Mixed().eval(), Preprocessing(12))
    with pytest.raises(um.UserError, match="linear layers, and this backbone has none"):
        um.FewShotClassifier(teachers[0], "lora")
    with pytest.raises(um.UserError, match="rank of lora must be at least 1"):
        um.FewShotClassifier(backbone, "lora:rank=0")
    backbone.network.register_forward_hook(lambda module, inputs, output: output.detach())
    with pytest.raises(um.UserError, match="no gradient"):
        um.FewShotClassifier(backbone, "lora").fit(images(7), LABELS)


@pytest.mark.slow
@pytest.mark.needs("sentence_transformers")
def test_texts(tmp_path):
    texts = ["I was charged twice", "Refund my fee", "My parcel is late", "The courier never came. " * 80]
    labels, new = ["money", "money", "post", "post"], ["Where is my package?", "The bill is wrong"]
    model = um.TextClassifier(method="lora:steps=3:lr=0.003").fit(texts, labels)
    untuned, tuned = model._encoder.embedder, model._fit.tuned
    assert_close(untuned(texts).detach(), untuned.embed(texts)[0].final, 1e-4)
    before, after = (embedder.embed(texts)[0].final for embedder in (untuned, tuned))
    assert after[0] @ after[1] - after[0] @ after[2] > before[0] @ before[1] - before[0] @ before[2] + 0.1
    assert model.predict(new).tolist() == ["post", "money"]
    model.save(path := tmp_path / "model.pt")
    assert path.stat().st_size < 2e6
    for again in (um.load_classifier(path), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(again.predict_proba(new), model.predict_proba(new), atol=1e-5)
        np.testing.assert_allclose(again.familiarity(new), model.familiarity(new), atol=1e-5)


@pytest.mark.slow
@pytest.mark.needs("transformers")
def test_it_helps_on_real_handwriting(real_data):
    options = {"episodes": 1, "ways": 10, "shots": 1, "image_size": 70}
    found = um.evaluate("facebook/dinov2-small", real_data / "omniglot", "whitened,lora", **options)["domains"]
    assert found["omniglot"]["lora"]["mean"] > found["omniglot"]["whitened"]["mean"] + 5
