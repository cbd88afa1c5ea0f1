"""Every compared method against values from its authors' released code, in float64."""

from itertools import chain

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import url_models as um
from tests.helpers import assert_close
from tests.models.helpers import golden_resnet18
from url_models.methods.learned_state import start_state
from url_models.methods.meta import alfa, finetune_linear, proto_maml
from url_models.methods.parsing import as_method

LABELS, QUERY_LABELS = torch.tensor([0, 1, 2, 0, 1, 0]), torch.tensor([0, 1, 2, 0])


class Case:
    """Draws the inputs, and then the weights that it is given, in that order."""

    def __init__(self, values, shape=None):
        self.values, self.options, self.checked = values, values.get("options", {}), {"seed", "options"}
        r = self.r = np.random.RandomState(values["seed"])
        x = np.maximum(r.randn(*shape), 0) if shape else 0.5 * r.randn(10, 3, 1, 1) + 0.5 * r.randn(10, 3, 33, 33)
        self.support, self.query = torch.tensor(x).split(6)

    @torch.no_grad()
    def draw(self, tensor, kind=None):
        kind = kind or ("matrix" if tensor.ndim > 1 else "other")
        if kind == "scale":
            values = self.r.uniform(0.5, 1.5, tensor.shape)
        else:
            values = self.r.randn(*tensor.shape) * (np.prod(tensor.shape[1:]) ** -0.5 if kind == "matrix" else 0.1)
        tensor.copy_(torch.tensor(values))

    def fill(self, *modules):
        for layer in chain.from_iterable(module.modules() for module in modules):
            for name, weight in layer.named_parameters(recurse=False):
                self.draw(weight, "scale" if isinstance(layer, nn.BatchNorm2d) and name == "weight" else None)

    def lesson(self, **fields):
        return um.Lesson(self.support, LABELS, self.query, QUERY_LABELS, 3, **{"domain": 0, **fields})

    def check(self, **found):
        for name, actual in found.items():
            expected, actual = self.values[name], actual.detach()
            self.checked.add(name)
            if isinstance(expected, float):
                assert_close(actual, expected, 1e-7)
                continue
            assert list(actual.shape) == expected["shape"], name
            assert_close(actual.norm(), expected["norm"], 1e-7)
            assert np.abs(actual.flatten()[:4].numpy() - expected["first"]).max() <= 1e-7 * expected["norm"], name

    def check_loss(self, loss, first_weight):
        self.check(loss=loss, gradient=torch.autograd.grad(loss, first_weight, retain_graph=True)[0])


@pytest.fixture
def case(golden, request):
    """Fails a test that leaves one of its case's values unchecked."""
    made = []

    def make(name, shape=None):
        made.append(Case(golden("methods")[name], shape))
        return made[-1]

    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield make
    torch.set_default_dtype(default)
    assert all(golden.checked >= golden.values.keys() for golden in made)


class Sized(um.Backbone):
    def __init__(self, network, width):
        super().__init__(network, None)
        self.width = lambda: width


@pytest.fixture
def resnet(golden, case):
    network = um.build_network("resnet18")
    network.load_state_dict(golden_resnet18(golden("resnet18"))[0])
    return Sized(network, 512).eval().requires_grad_(False)


def started(text, backbones, domains=8, **options):
    method = as_method(text, **options)
    start_state(method, backbones, dict.fromkeys(map(str, range(domains)), 3))
    return method


@pytest.mark.parametrize("name", ["copa", "copa_mnist"])
def test_copa(case, name):
    c = case(name, (10, 16))
    head = um.fit_head(c.support, LABELS, "copa", **c.options)
    (a, b), losses = head.weight, head.scorer.losses
    c.check(A=a, B=b, first_loss=losses[0], last_loss=losses[-1], logits=head.logits(c.query))


@pytest.mark.parametrize("name", ["copa_tsa", "copa_tsa_mnist"])
def test_copa_tsa(case, resnet, name):
    c = case(name)
    tuned, scorer = as_method("copa-tsa", **c.options).tune(resnet.copy(), c.support, LABELS, 3)
    adapter = (tuned.network.layer2[0].conv1.weight - resnet.network.layer2[0].conv1.weight)[..., 1:2, 1:2]
    (a, b), losses = scorer.weight, scorer.losses
    c.check(A=a, B=b, first_loss=losses[0], last_loss=losses[-1], logits=scorer(tuned(c.query)), first_adapter=adapter)


def test_urt(case):
    c = case("urt", (10, 8, 16))
    c.support, c.query = (functional.normalize(features, dim=2).flatten(1) for features in (c.support, c.query))
    method, lesson = started("urt:keys=12", [Sized(nn.Identity(), 16)] * 8), c.lesson(widths=(16,) * 8)
    c.fill(*chain.from_iterable(zip(method.state.queries, method.state.keys, strict=True)))
    scorer = method.fit(lesson.task())
    c.check(M=scorer.mixture, logits=scorer(c.query))
    c.check_loss(method.episode_loss(None, lesson), method.state.queries[0].weight)


def fill_generators(c, state):
    for generator, rho in zip(state.generators, state.rhos, strict=True):
        c.fill(*(child for name, child in generator.named_children() if name != "vectors"))
        for vector, row in zip(generator.vectors, rho, strict=True):
            c.fill(vector)
            c.draw(row)


def check_film(c, method, resnet, z, **lesson):
    tuned, scorer = method.tune(resnet, c.support, LABELS, 3)
    first, last = (f"network.{name}" for name in ("layer1.0.bn1", "layer4.1.bn2"))
    gamma = {name: tuned.get_submodule(name).weight / resnet.get_submodule(name).weight for name in (first, last)}
    beta = tuned.get_submodule(last).bias - gamma[last] * resnet.get_submodule(last).bias
    c.check(z=z, first_gamma=gamma[first], last_beta=beta, query_features=(query := tuned(c.query)))
    c.check(logits=scorer(query))
    c.check_loss(method.episode_loss(resnet, c.lesson(**lesson)), method.state.encoder[0].weight)
    if "logits_zero" in c.values:
        lesson = c.lesson()
        tuned, scorer = method.with_options(one_shot="zero").tune(resnet, lesson.support, lesson.labels, lesson.classes)
        c.check(logits_zero=scorer(tuned(lesson.query)))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cnaps", "cnaps"),
        ("cnaps_ar", "cnaps:generator=autoregressive"),
        ("cnaps_tasknorm", "cnaps:norm=task"),
        ("simple_cnaps", "simple-cnaps"),
    ],
)
def test_cnaps(case, resnet, name, text):
    c, method = case(name), started(text, [resnet])
    c.fill(method.state.encoder)
    fill_generators(c, method.state)
    if method.name == "cnaps":
        c.fill(method.state.head_weights, method.state.head_bias)
    if name == "cnaps_tasknorm":
        c.draw(method.state.encoder_shares, "other")
        c.draw(method.state.backbone_shares, "other")
    check_film(c, method, resnet, method.encode(c.support))


def test_tri_m(case, resnet):
    c, method = case("tri_m"), started("tri-m", [resnet])
    c.fill(method.state.encoder, method.state.gate)
    fill_generators(c, method.state)
    z, domain_logits = method.encode(c.support)
    c.check(gate=domain_logits.softmax(0))
    check_film(c, method, resnet, z, **c.options)


def meta_dataset_resnet():
    return Sized(um.build_network("meta-dataset-resnet18").body, 512)  # the golden images are never resized


@pytest.mark.parametrize(
    ("name", "text"),
    [("protonet", "protonet-euclidean:moments=support"), ("proto_maml", "proto-maml:steps=2:training_steps=2:lr=0.01")],
)
def test_prototypes(case, name, text):
    c, method, backbone = case(name), as_method(text), meta_dataset_resnet()
    c.fill(backbone)
    for weight in backbone.parameters():
        weight.data *= 0.1 if weight.ndim == 1 else 1
    tuned, scorer = method.tune(backbone.copy().eval().requires_grad_(False), c.support, LABELS, 3)
    c.check(logits=scorer(tuned(c.query)))
    c.check_loss(method.episode_loss(backbone, c.lesson()), backbone.network.conv1.weight)


def test_finetune_linear(case, monkeypatch):
    c, backbone, directions = case("finetune"), Sized(um.build_network("wide-resnet"), 128), torch.empty(3, 128)
    c.fill(backbone)
    c.draw(directions)
    monkeypatch.setattr(finetune_linear, "first_directions", lambda *_: directions)
    method = as_method("finetune-linear", **finetune_linear.FinetuneLinear().paper_options() | c.options)
    tuned, scorer = method.tune(backbone.eval(), c.support, LABELS, 3)
    c.check(logits=scorer(tuned(c.query)))


def test_flute(case):
    c, backbone = case("flute"), meta_dataset_resnet().eval().requires_grad_(False)
    method = started("flute", [backbone], **c.options)
    tables = zip(method.state.scales, method.state.shifts, strict=True)
    for layer in backbone.modules():
        if isinstance(layer, nn.Conv2d):
            c.fill(layer)
        elif isinstance(layer, nn.BatchNorm2d):
            for table, kind in zip(next(tables), ("scale", "other"), strict=True):
                c.draw(table, kind)
    c.fill(method.state.blender)
    tuned, scorer = method.tune(backbone, c.support, LABELS, 3)
    c.check(blend=method.state.blender(c.support).softmax(0), logits=scorer(tuned(c.query)))


@pytest.mark.parametrize("name", ["alfa", "alfa_second_order"])
def test_alfa(case, name):
    c, model, rule = case(name, (10, 16)), nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 3)), alfa.Rule(4, 5, 0.01)
    c.fill(model, rule.generator)

    def logits(weights, x):
        return functional.linear(functional.linear(x, *weights[:2]).relu(), *weights[2:])

    def support_loss(weights):
        return functional.cross_entropy(logits(weights, c.support), LABELS)

    found = logits(proto_maml.inner_loop(support_loss, list(model.parameters()), rule, **c.options), c.query)
    c.check_loss(loss := functional.cross_entropy(found, QUERY_LABELS), model[0].weight)
    c.check(logits=found, generator_gradient=torch.autograd.grad(loss, rule.generator[0].weight)[0])
