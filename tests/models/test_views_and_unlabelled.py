"""`auto` on several depths, and with unlabelled rows."""

import numpy as np
import pytest
import timm
import torch
from scipy import optimize
from torch import nn
from torch.nn import functional

import url_models as um
from tests.helpers import assert_close
from url_models.backbones.embedder import Embedder
from url_models.backbones.huggingface import _ImageFeatures
from url_models.data.preprocessing import Preprocessing
from url_models.evaluation import scoring
from url_models.methods.auto import views
from url_models.methods.auto.unlabelled import _spread_labels, evenly_thinned
from url_models.methods.auto.whitening import Scatter
from url_models.methods.parsing import as_method


def embedder_of(network, size=32, **history):
    return Embedder([um.Backbone(network.eval(), Preprocessing(size), **history)], with_views=True)


def pooled(maps):
    return [functional.adaptive_avg_pool2d(feature_map, grid).flatten(1) for feature_map in maps for grid in (1, 3)]


@pytest.mark.parametrize(
    ("name", "options", "stages"),
    [
        ("test_resnet", {}, 3),
        ("test_vit", {"img_size": 64, "depth": 6}, [1, 3, 5]),
        ("swin_tiny_patch4_window7_224", {"img_size": 64, "embed_dim": 24, "depths": (1, 1, 1, 1)}, 3),
    ],
)
def test_views_are_timms_own_intermediates_pooled(name, options, stages):
    network, batch = timm.create_model(name, num_classes=0, **options), torch.randn(2, 3, 64, 64)
    embedder = embedder_of(network, 64)
    found = embedder([batch])[0]
    assert torch.equal(found.final, network(batch))
    maps = network.forward_intermediates(batch, indices=stages, intermediates_only=True)
    assert_close(torch.cat(found.views, 1), torch.cat(pooled(maps), 1), 1e-5)
    assert not any(module._forward_hooks for module in network.modules())


SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": 64, "patch_size": 8}


@pytest.mark.parametrize(
    ("family", "options", "states"),
    [
        ("Dinov2WithRegisters", {"num_hidden_layers": 6, **SIZES}, [2, 4, 6]),
        ("CLIPVision", {"num_hidden_layers": 3, **SIZES}, [1, 2, 3]),
        ("ResNet", {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}, [2, 3, 4]),
        ("ConvNext", {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}, [2, 3, 4]),
        ("Swin", {"image_size": 64, "embed_dim": 24, "depths": [1] * 4, "window_size": 2}, [2, 3, 4]),
    ],
)
@pytest.mark.needs("transformers")
def test_views_are_hugging_faces_own_hidden_states_pooled(family, options, states):
    import transformers

    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**options))
    embedder, batch = embedder_of(_ImageFeatures(model), 64), torch.randn(2, 3, 64, 64)
    maps = [model(batch, output_hidden_states=True).hidden_states[state] for state in states]
    if maps[0].ndim == 3:
        leading = {"Dinov2WithRegisters": 5, "CLIPVision": 1, "Swin": 0}[family]
        maps = [states[:, leading:].mT.unflatten(2, (round((states.shape[1] - leading) ** 0.5), -1)) for states in maps]
    assert_close(torch.cat(embedder([batch])[0].views, 1), torch.cat(pooled(maps), 1), 1e-5)


@pytest.mark.parametrize("architecture", ["conv4", "resnet18", "meta-dataset-resnet18", "wide-resnet"])
def test_our_networks_have_views(architecture):
    assert len(embedder_of(um.build_network(architecture), origin={"architecture": architecture}).view_widths) == 6


def test_a_network_with_no_known_stages_falls_back(folders):
    network = nn.Sequential(nn.Conv2d(3, 4, 3, 4), nn.Flatten())
    with pytest.warns(UserWarning, match="auto sees only its final features"):
        found = um.evaluate(um.Backbone(network, Preprocessing(12)), folders[0], "auto,whitened", episodes=2)["domains"]
    assert found["alpha"]["auto"]["episodes"] == found["alpha"]["whitened"]["episodes"]


def viewed_task(informative, shots=8):
    """Seven views of five classes, of which one knows the class. The first rows are the support set."""
    labels = torch.arange(5 * shots + 200) % 5
    parts = [torch.randn(len(labels), 16).double() for _ in range(7)]
    parts[informative] += 1.2 * torch.randn(5, 16)[labels]
    rows, count = torch.cat(parts, 1), 5 * shots
    return um.Task(rows[:count], labels[:count], 5, views=(16,) * 6), rows[count:], labels[count:]


@pytest.mark.parametrize("informative", [0, 1, 6])
def test_the_support_set_finds_the_useful_view(informative):
    task, query, truth = viewed_task(informative)
    scorer = as_method("auto").fit(task)
    confidence, predicted = scorer(query).softmax(1).max(1)
    accuracy = (predicted == truth).double().mean()
    assert scorer.weights.argmax() == informative and accuracy > 0.9 and abs(confidence.mean() - accuracy) < 0.1


@pytest.mark.parametrize(("grid_cosine", "least", "most"), [(0.9, 0.03, 0.04), (0.8, 0.4, 0.48), (0.2, 0.84, 0.85)])
def test_at_one_shot_the_stages_gain_weight_as_layouts_differ_more_than_textures(grid_cosine, least, most):
    def rows(cosine):  # of unit length, and each two at that cosine
        return -torch.linalg.cholesky(cosine + (1 - cosine) * torch.eye(5))

    features = torch.cat([rows(cosine) for cosine in (0.5, 0.9, grid_cosine, 0.7, 0.7, 0.5, 0.5)], 1)
    weights = as_method("auto").fit(um.Task(features, torch.arange(5), 5, views=(5,) * 6)).weights
    assert least <= weights[1:].sum() / weights.sum() <= most


def test_crops_show_what_varies_within_a_class_at_one_shot():
    centres, nuisance, truth = torch.randn(5, 32), 3 * torch.randn(2, 32), torch.arange(205) % 5

    def varied(rows):
        return rows + torch.randn(*rows.shape[:-1], 2) @ nuisance

    rows = varied(centres[truth])
    task = um.Task(rows[:5], truth[:5], 5)
    with_crops = task._replace(crops=varied(centres[:, None].expand(5, 2, 32)))
    without, with_them = (as_method("auto").fit(one)(rows[5:]).argmax(1) == truth[5:] for one in (task, with_crops))
    assert with_them.float().mean() > without.float().mean() + 0.15


def test_a_blend_is_the_sum_of_its_heads():
    task, query, _ = viewed_task(3)
    task = task._replace(views=(4, 44, 16, 16, 8, 8))  # narrower and wider than the rows are many
    fitted = views.Views(task)
    expected = sum(head(rows) for head, rows in zip(fitted.heads(), fitted.split(query), strict=True))
    assert_close(as_method("auto").fit(task)(query), (8 / 7) ** 0.5 * expected, 1e-10)  # of 8 examples, 7 were left in


def test_the_weights_are_the_posteriors_mode():
    fitted = views.Views(viewed_task(2)[0])
    cosines, targets = fitted.left_out_cosines(slice(None)), fitted.scatters[0].targets(slice(None))
    prior = fitted._prior_weights()
    precision = (1.5**2 * torch.eye(7).double() + 0.5**2).inverse()

    def objective(logarithms):
        offsets = torch.as_tensor(logarithms) - prior.log()
        logits = cosines @ torch.as_tensor(logarithms).exp()
        return float(offsets @ precision @ offsets / 2 - (targets * logits.log_softmax(1)).sum())

    assert objective(fitted.weights.log()) < optimize.minimize(objective, prior.log().numpy()).fun + 0.01


def test_evaluating_in_parts_changes_nothing(folders, teachers, monkeypatch):
    def run():
        methods = "auto,ncc,auto:teachers=best"
        return um.evaluate(teachers, folders[0], methods, episodes=5, ways=3, shots=1)["domains"]

    whole, embedded, embed = run(), [], Embedder.embed_domain
    monkeypatch.setattr(scoring, "MOST_VIEW_BYTES", 2 * 4 * 2560 * 40)  # 40 images
    monkeypatch.setattr(Embedder, "embed_domain", lambda *given: embedded.append(len(given[2])) or embed(*given))
    assert run() == whole and len(embedded) > 1 and max(embedded) <= 40


def test_trust_counts_as_repetition():
    rows, labels = torch.randn(12, 5).double(), torch.arange(12) % 3
    counts, query = torch.tensor([1] * 6 + [0, 2, 3] * 2), torch.randn(4, 5).double()
    repeated = um.Task(rows.repeat_interleave(counts, 0), labels.repeat_interleave(counts), 3)
    scatters = Scatter.of_views([um.Task(rows, labels, 3)], counts.double()) + Scatter.of_views([repeated])
    assert_close(*(scatter.head(torch.tensor(0.3), torch.tensor(1.0))(query) for scatter in scatters), 1e-8)


def test_spreading_is_the_limit_of_repeated_steps():
    rows = functional.normalize(torch.randn(30, 4).double())
    alike, task = rows @ rows.T, um.Task(rows[:5], torch.tensor([0, 0, 0, 1, 2]), 3)
    nearest = (alike - 9 * torch.eye(30)).argsort(1, descending=True).argsort(1) < 10
    edges = alike.clamp_min(0) ** 3 * (nearest.double() + nearest.T.double())
    edges = edges / (edges.sum(1, keepdim=True) * edges.sum(1)).sqrt()
    arrived = sources = torch.cat([task.membership().T / torch.tensor([3, 1, 1]), torch.zeros(25, 3)])
    for _ in range(100):
        arrived = sources + 0.7 * edges @ arrived
    assert_close(_spread_labels(alike, task), functional.normalize(arrived[5:], p=1), 1e-8)


@pytest.mark.parametrize(("foreign", "least_gain"), [(0, 0.1), (30, 0.05)])
def test_unbalanced_unlabelled_rows_help_at_one_shot(foreign, least_gain):
    gains = []
    for _ in range(8):
        centres, truth = 0.65 * torch.randn(10, 64), torch.arange(200) % 5
        hidden = torch.arange(10).repeat_interleave(torch.tensor([3, 8, 15, 40, 80, *[foreign] * 5]))
        support, unlabelled, query = (
            centres[classes] + torch.randn(len(classes), 64) for classes in (truth[:5], hidden, truth)
        )
        heads = (um.fit_head(support, truth[:5], unlabelled=more) for more in (None, unlabelled))
        without, with_it = ((head.predict(query) == truth).double().mean() for head in heads)
        gains.append(with_it - without)
    assert np.mean(gains) > least_gain


def test_unlabelled_rows_of_any_number_and_bad_ones(task):
    x, labels, query, _ = task
    alone = um.fit_head(x, labels).logits(query)
    assert torch.equal(um.fit_head(x, labels, unlabelled=query[:0]).logits(query), alone)
    assert um.fit_head(x, labels, unlabelled=query[:1].numpy()).logits(query).isfinite().all()
    assert len(set(evenly_thinned(2001))) == 2000 and evenly_thinned(10**6)[-1] == 999_500
    for options, message in [
        ({"unlabelled": query, "method": "mokd"}, "mokd can't learn from unlabelled"),
        ({"unlabelled": query[:, :3]}, "unlabelled ones have"),
        ({"unlabelled": query * torch.nan}, "unlabelled features hold NaN"),
        ({"transductive": True}, "give those rows as unlabelled"),
    ]:
        with pytest.raises(um.UserError, match=message):
            um.fit_head(x, labels, **options)


def test_evaluate_marks_transductive_results(folders, teachers):
    results = um.evaluate(teachers[0], folders[1], "whitened,whitened:transductive=true", episodes=8, protocol="1shot")
    plain, transductive = results["domains"]["beta"].values()
    assert transductive["transductive"] and "transductive" not in plain and transductive["mean"] > plain["mean"]
    assert "whitened:transductive=true is transductive" in um.format_results(results)


def test_crops_lengthen_only_the_final_views_deflation():
    rows = torch.randn(5, 7 * 32)
    task = um.Task(rows, torch.arange(5), 5, views=(32,) * 6, crops=torch.randn(5, 2, 32))
    fitted = views.Views(task)
    expected = sum(head(part) for head, part in zip(views.heads_for(task, fitted), fitted.split(rows), strict=True))
    scorer = as_method("auto").fit(task)
    assert_close(scorer(rows), expected, 1e-5)
    assert scorer.deflation.numel() + scorer.further_deflation.numel() == 10 * 32
