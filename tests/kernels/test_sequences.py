"""compare_models and the CKA meter on padded tokens, sequence-first layers and lists of images."""

import copy
import threading

import pytest
import torch
from torch import nn

import fastkernels as fk
from tests.helpers import assert_close

LENGTHS = torch.tensor([6, 3, 4, 5, 6, 2, 3, 4])
MASK = torch.arange(6) < LENGTHS[:, None]
POOLED = {
    None: lambda rows: rows.mean(0, keepdim=True),
    "mean": lambda rows: rows.mean(0, keepdim=True),
    "first": lambda rows: rows[:1],
    "last": lambda rows: rows[-1:],
    "tokens": lambda rows: rows,
}


def plain_rows(tokens, mask, pool=None):
    return torch.cat([POOLED[pool](sample[real]) for sample, real in zip(tokens, mask, strict=True)])


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2))
        self.attention, self.pooler = nn.Identity(), nn.Linear(5, 3)

    def forward(self, x, attention_mask=None):
        self.attention((x @ x.mT)[:, None])
        for block in self.blocks:
            x = block(x)
        return self.pooler(x[:, 0])


@pytest.mark.parametrize("pool", POOLED)
@pytest.mark.parametrize("mask", [MASK, MASK.flip(1)], ids=["right", "left"])
def test_nothing_at_a_masked_position_counts(device, pool, mask):
    model, x = Text().to(device), torch.randn(8, 6, 5, device=device)
    first = model.blocks[0](x)
    expected = fk.cka(*(plain_rows(states, mask, pool) for states in (first, model.blocks[1](first))), unbiased=True)
    batch = {"x": x.masked_fill(~mask[..., None].to(device), torch.nan), "attention_mask": mask.long()}
    found = fk.compare_models(model, model, [batch], blocks=True, pool=pool)
    assert found.layers_a == ["blocks.0", "blocks.1"] and found.samples == 8
    assert_close(found.matrix[0, 1], expected, 1e-5)
    meter = fk.CKA(pool=pool)
    meter.update(first, model.blocks[1](first), mask)
    assert_close(meter.compute(), expected, 1e-5)


def test_layers_whose_padding_cannot_be_left_out():
    model, batch = Text(), {"x": torch.randn(8, 6, 5), "attention_mask": MASK}
    with pytest.warns(UserWarning, match=r"\['attention'\]"):
        assert "pooler" in fk.compare_models(model, model, [batch]).layers_a
    with pytest.warns(UserWarning, match=r"\['attention', 'pooler'\]"):
        fk.compare_models(model, model, [batch], pool="tokens")
    assert "attention" in fk.compare_models(model, model, [batch], mask=lambda batch: None).layers_a


def test_each_model_has_its_own_tokens():
    a, b, other_mask = Text(), Text(), torch.arange(9) < LENGTHS[:, None] + 3
    batch = {"a": (torch.randn(8, 6, 5), MASK), "b": (torch.randn(8, 9, 5), other_mask)}
    options = {
        "inputs": (lambda batch: batch["a"], lambda batch: batch["b"]),
        "layers_a": "*.0",
        "layers_b": "blocks.0",
    }
    rows = [plain_rows(model.blocks[0](x), mask) for model, (x, mask) in zip((a, b), batch.values(), strict=True)]
    assert_close(fk.compare_models(a, b, [batch], **options).matrix[0, 0], fk.cka(*rows, unbiased=True), 1e-4)
    with pytest.raises(ValueError, match="masks differ"):
        fk.compare_models(a, b, [batch], pool="tokens", **options)


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("additive", [False, True])
def test_torchs_own_encoder(batch_first, additive):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first), 2).eval()
    x, mask = torch.randn(8, 7, 16), torch.arange(7) < LENGTHS[:, None]  # every sample has padding
    firsts = [model.layers[0](sample[real]) for sample, real in zip(x, mask, strict=True)]
    rows = [torch.stack([sample.mean(0) for sample in layer]) for layer in (firsts, map(model.layers[1], firsts))]
    padding = torch.zeros(8, 7).masked_fill(~mask, -torch.inf) if additive else ~mask
    batch = {"src": x if batch_first else x.transpose(0, 1), "src_key_padding_mask": padding}
    found = fk.compare_models(model, model, [batch], layers_a="layers.*", layers_b=["layers.1", "**.linear1"])
    assert found.layers_b == ["layers.1", "layers.0.linear1", "layers.1.linear1"]
    assert_close(found.matrix[0, 0], fk.cka(*rows, unbiased=True), 1e-4)


class Turned(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.transpose(0, 1))


@pytest.mark.parametrize("steps", [8, 5])
def test_sequence_first_layers(steps):
    batches, linear, first = torch.randn(2, 8, steps, 4), nn.Linear(4, 6), nn.GRU(4, 6, batch_first=True)
    (second := nn.GRU(4, 6)).load_state_dict(first.state_dict())
    for a, b in ((linear, copy.deepcopy(linear)), (first, second)):
        assert_close(fk.compare_models(nn.Sequential(a), Turned(b), batches).matrix, [[1.0]], 1e-5)


def test_sequence_first_input():
    model, batches = nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 6)), torch.randn(2, 5, 8, 4)
    with pytest.raises(ValueError, match="batch_first=False"):
        fk.compare_models(model, model, batches)
    x = model[0](batches[0])
    expected = fk.cka(*(states.transpose(0, 1).flatten(1) for states in (x, model[1](x)[0])), unbiased=True)
    assert_close(fk.compare_models(model, model, batches[:1], batch_first=False).matrix[0, 1], expected, 1e-5)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Conv2d(3, 2, 1)

    def forward(self, images):
        return self.body(torch.stack([image[:, :4, :4] for image in images]))


@pytest.mark.parametrize("inputs", [None, lambda batch: batch[0], lambda batch: (batch[0],)])
def test_lists_of_images(inputs):
    batch = [torch.rand(3, 4, 4 + number) for number in range(6)], [{}] * 6
    assert fk.compare_models(model := Detector(), model, [batch], inputs=inputs).samples == 6


def test_mistakes_are_named():
    model, x = Text(), torch.randn(8, 6, 5)
    for mask, options, message in [
        (MASK[:, None], {}, r"\(samples, tokens\) tensor"),
        (MASK[:5], {}, "a row for each of 8"),
        (MASK.float().log(), {}, "additive"),
        (MASK & False, {}, "sample 0 has none"),
        (MASK, {"layers_a": "block.*"}, "no layer that matches 'block"),
        (MASK, {"pool": "max"}, "pool: expected one of"),
        (MASK, {"mask": MASK}, "a function of the batch"),
    ]:
        with pytest.raises(ValueError, match=message):
            fk.compare_models(model, model, [{"x": x, "attention_mask": mask}], **{"blocks": True, **options})
    with pytest.raises(ValueError, match="no repeated blocks"):
        fk.compare_models(nn.Linear(5, 2), model, [x], blocks=True)
    with pytest.raises(ValueError, match="expected the shape"):
        fk.CKA().update(x, x, MASK[:, :5] | True)


def test_another_threads_passes_are_not_read():
    def interrupt(module, inputs):
        if threading.current_thread() is threading.main_thread():
            (other := threading.Thread(target=model, args=[torch.randn(8, 4)])).start()
            other.join()

    (model := nn.Sequential(nn.Linear(4, 4))).register_forward_pre_hook(interrupt)
    assert fk.compare_models(model, model, [torch.randn(8, 4)]).layers_a == ["0"]


def test_the_meter_sums_unbiased_hsic():
    x, meter = torch.randn(40, 6, 3), fk.CKA(kernel="imq")
    layers = [x, x.tanh(), x[..., :1].square()]
    for batch in zip(*layers, strict=True):
        meter.update(batch[:2], batch[2:])
    meter.update([x[0, :3]] * 2, [x[0, :3]])  # too few rows
    sums = [[fk.hsic(a, b, kernel="imq").sum() for b in layers] for a in layers]
    assert_close(meter.compute(), [[sums[i][2] / (sums[i][i] * sums[2][2]).sqrt()] for i in (0, 1)], 1e-5)
    meter.reset()
    with pytest.raises(ValueError, match="at least 4 rows"):
        meter.compute()


def test_many_tokens_count_as_several_batches():
    x, meter, expected = torch.randn(3, 400, 2), fk.CKA(pool="tokens", outliers=None), fk.CKA()
    meter.update(x, x.square())
    for part in range(2):
        expected.update(rows := x.flatten(0, 1)[part::2], rows.square())
    assert_close(meter.compute(), expected.compute(), 1e-6)


def test_the_interval_covers_the_truth_and_the_frame_is_labelled():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU())

    def compared(batches):
        return fk.compare_models(model, model, torch.randn(batches, 16, 3), layers_a="0", layers_b="1")

    truth = compared(1000).matrix
    pytest.importorskip("scipy")
    pytest.importorskip("pandas")
    covered = [(low <= truth <= high).item() for low, high in (compared(6).interval(0.8) for _ in range(150))]
    assert 0.68 < sum(covered) / 150 < 0.92  # over 3 standard errors either way
    with pytest.raises(ValueError, match="2 batches"):
        (found := compared(1)).interval()
    assert found.to_frame().loc["0", "1"] == found.matrix.item()
