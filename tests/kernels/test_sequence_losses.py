"""CKALoss and HSICLoss on padded tokens and lists of layers, against the functions on the real rows alone."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fastkernels as fk
from fastkernels._native import engine
from tests.helpers import assert_close, with_gradients
from tests.kernels.test_sequences import MASK, POOLED, plain_rows

POOLS = [choice for choice in POOLED if choice]


def tokens(*shape, dtype=torch.float64):
    x = torch.randn(*shape, 5, dtype=dtype)
    return x, (x[..., :3] + 0.5 * torch.randn(*shape, 3, dtype=dtype)).tanh()


def spoiled(x, mask):
    return torch.where(mask[..., None], x, torch.nan)


def assert_same(found, expected, tolerance):
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted, tolerance)


@pytest.mark.parametrize(
    "options", [{"median_grad": True}, {"kernel": "linear", "unbiased": False}], ids=["rbf", "linear"]
)
@pytest.mark.parametrize("lengths", [[9, 1, 20], [67, 40, 0]], ids=str)  # whole tiles are left out, or part of one
def test_real_tokens_alone_on_every_path(target, tiles, options, lengths):
    mask, (x, y) = torch.arange(67) < torch.tensor(lengths)[:, None], tokens(3, 67)
    loss, options = fk.CKALoss(pool="tokens", **options), {"unbiased": True} | options
    found = with_gradients(lambda x, y: loss(x, y, mask=mask), spoiled(x, mask), spoiled(y, mask))
    with fk.use_backend("reference"):
        assert_same(found, with_gradients(lambda x, y: 1 - fk.cka(x[mask], y[mask], **options), x, y), 1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_narrow_formats(target, dtype):
    mask, (x, y) = torch.arange(50) < torch.tensor([9, 30, 17])[:, None], (states.to(dtype) for states in tokens(3, 50))
    with torch.autocast(x.device.type, torch.bfloat16):
        found = with_gradients(lambda x: fk.CKALoss(pool="tokens")([x, x], [y, y], mask=mask), spoiled(x, mask))
    expected = with_gradients(lambda x: 1 - fk.cka(x[mask], y[mask].double(), unbiased=True), x.double())
    assert_close(found[0], expected[0], 1e-4)
    assert_close(found[1], expected[1], 1e-4 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("mask", [MASK, MASK.flip(1)], ids=["right", "left"])
@pytest.mark.parametrize("skip", [0, 1])
def test_pools(backend, pool, mask, skip):
    (x, y), real = tokens(8, 6), mask & (mask.cumsum(1) > skip)
    with fk.use_backend(backend):
        loss = fk.HSICLoss(pool=pool, skip_first=skip)
        found = with_gradients(lambda x, y: loss(x, y, mask=mask.long()), spoiled(x, real), spoiled(y, real))
    expected = with_gradients(lambda x, y: fk.hsic(plain_rows(x, real, pool), plain_rows(y, real, pool)), x, y)
    assert_same(found, expected, 1e-8)


def test_a_pool_of_ones_own_and_a_mask_for_each_side():
    (x, _), (y, _), other = tokens(8, 6), tokens(8, 9), torch.arange(9) < torch.arange(1, 9)[:, None]
    found = fk.CKALoss(pool=lambda rows, mask: rows.sum(1), outliers=None)(
        spoiled(x, MASK), spoiled(y, other), mask=(MASK, other)
    )
    sums = [(states * mask[..., None]).sum(1) for states, mask in ((x, MASK), (y, other))]
    assert_close(found, 1 - fk.cka(*sums, unbiased=True), 1e-9)


@pytest.mark.parametrize("side", [0, 1])
def test_a_sample_that_is_empty_on_one_side_leaves_both(side):
    (x, y), masks, loss = tokens(8, 6), [MASK, MASK], fk.CKALoss(pool="mean")
    masks[side] = MASK.index_fill(0, torch.tensor([0]), False)
    assert_close(loss(x, y, mask=masks), loss(x[1:], y[1:], mask=MASK[1:]), 1e-9)


def test_attributes_of_samples_and_of_tokens():
    (x, y), labels, lengths = tokens(8, 6), torch.arange(8) % 3, MASK.sum(1)
    by_token, by_sample = fk.HSICLoss(pool="tokens"), fk.HSICLoss(pool="mean")
    for attribute in (labels, y[:, 0], y[:, 0, 0]):
        assert_close(by_token(x, attribute, mask=MASK), fk.hsic(x[MASK], attribute.repeat_interleave(lengths, 0)), 1e-9)
        assert_close(by_sample([x, x], attribute, mask=MASK), fk.hsic(plain_rows(x, MASK), attribute), 1e-9)
    tags = (y[..., 0] > 0).long().masked_fill(~MASK, -100)
    assert_close(by_token(x, tags, mask=MASK), fk.hsic(x[MASK], tags[MASK]), 1e-9)
    assert fk.HSICLoss()(x[:, 0], labels) == fk.hsic(x[:, 0], labels)


def test_lists_of_layers_are_one_native_call(monkeypatch):
    student, teacher = ([torch.randn(8, 6, 2 + depth).double() for depth in range(count)] for count in (3, 7))
    calls, run = [], engine.run
    monkeypatch.setattr(
        engine, "run", lambda entry, *given, **named: calls.append(entry) or run(entry, *given, **named)
    )
    for pairs, places in ((None, [(0, 0), (1, 3), (2, 6)]), ([(2, 1), (-1, -1)], [(2, 1), (2, 6)])):
        calls.clear()
        found = fk.CKALoss(pool="tokens", pairs=pairs, reduction="none", outliers=None)(
            student, tuple(teacher), mask=MASK
        )
        assert calls == ["choose_tokens", "dependence"]
        assert_close(found, [1 - fk.cka(student[i][MASK], teacher[j][MASK], unbiased=True) for i, j in places], 1e-9)
    flat = [[states[:, 0] for states in side] for side in (student, teacher[:3])]
    assert_close(fk.CKALoss()(*flat), 1 - torch.stack(list(map(fk.cka, *flat))).mean(), 1e-9)


@pytest.mark.parametrize(("depth", "nearest"), [(5, [0, 1, 3, 4]), (6, [0, 2, 3, 5]), (12, [0, 4, 7, 11])])
def test_even_pairing_takes_the_nearest_layer(depth, nearest):
    short, long, loss = list(torch.randn(4, 8, 3)), list(torch.randn(depth, 8, 3)), fk.CKALoss(reduction="none")
    expected = loss(short, [long[place] for place in nearest])
    assert_close(loss(short, long), expected, 1e-5)
    assert_close(loss(long, short), expected, 1e-5)


@pytest.mark.parametrize(("unbiased", "least"), [(True, 4), (False, 2)])
def test_the_least_rows_still_count(unbiased, least):
    (x, y), mask = tokens(8, 6), (torch.arange(48) < least).view(8, 6)
    expected, loss = fk.hsic(x[mask], y[mask], unbiased=unbiased), fk.HSICLoss(unbiased=unbiased, pool="tokens")
    assert abs(expected) > 1e-5
    assert_close(loss(x, y, mask=mask), expected, 1e-9)
    x, y = x.flatten(0, 1), y.flatten(0, 1)
    assert_close(fk.HSICLoss(unbiased=unbiased)(x[: least + 1], y[: least + 1], [least, 1]), expected, 1e-9)


def test_too_few_rows_drop_out():
    (x, y), three = tokens(8, 6), (torch.arange(48) < 3).view(8, 6)
    for loss, rows, mask in (("tokens", 8, three), ("mean", 8, three)):
        value, gradient = with_gradients(lambda x: fk.CKALoss(pool=loss)(x, y[:rows], mask=mask), x[:rows])  # noqa: B023
        assert value == 0 and not gradient.any()
    x, y, loss = x.flatten(0, 1), y.flatten(0, 1), fk.CKALoss(unbiased=True)
    found = with_gradients(lambda x: loss(x, y, [20, 3, 0, 25]), x)
    assert_same(found, with_gradients(lambda x: (loss(x[:20], y[:20]) + loss(x[23:], y[23:])) / 2, x), 1e-9)


@pytest.mark.parametrize("pool", ["tokens", "last"])
def test_one_compiled_graph_serves_every_mask(pool):
    (x, y), loss, counter = (
        tokens(8, 6, dtype=torch.float32),
        fk.CKALoss(pool=pool),
        CompileCounterWithBackend("aot_eager"),
    )
    compiled = torch.compile(lambda x, mask: loss([x, x.tanh()], [y, x], mask=mask), backend=counter, fullgraph=True)
    for mask in (MASK.long(), MASK.flip(0).long(), torch.ones(8, 6).long()):
        found = with_gradients(lambda x: compiled(x, mask), x)  # noqa: B023
        assert_same(found, with_gradients(lambda x: loss([x, x.tanh()], [y, x], mask=mask), x), 1e-5)  # noqa: B023
    assert compiled(x.requires_grad_(), -9 * (~MASK).long()).isnan() and compiled(x, 0 * MASK.long()).isnan()
    assert counter.frame_count == 1


def test_under_vmap():
    (x, y), masks, loss = tokens(2, 8, 6), torch.stack([MASK, MASK.flip(0)]), fk.CKALoss(pool="tokens")
    found = torch.vmap(lambda x, y, mask: loss(x, y, mask=mask))(x, y, masks)
    assert_close(found, [loss(*sample[:2], mask=sample[2]) for sample in zip(x, y, masks, strict=True)], 1e-9)


def test_mistakes_are_named():
    x, y = tokens(8, 6)
    for options, arguments, mask, message in [
        ({}, (x, y), None, 'pool="tokens" or "mean"'),
        ({}, ([x], [y]), None, 'pool="tokens" or "mean"'),
        ({}, (x, y), MASK, "needs a pool"),
        ({"pool": "mean"}, (x, y), MASK.T, r"shape \(8, 6\)"),
        ({"pool": "tokens"}, (x, y), MASK[:, :5], r"shape \(8, 6\)"),
        ({"pool": "tokens"}, (x, y), MASK[:, None, None], r"\(samples, tokens\)"),
        ({"pool": "tokens"}, (x, y), MASK.float().log(), "additive"),
        ({"pool": "tokens"}, (x, y), MASK & False, "false everywhere"),
        ({"pool": "tokens"}, (x, y), (MASK, MASK.flip(0)), "masks differ"),
        ({"pool": "tokens"}, (x, y[:, :5]), None, "same tokens"),
        ({"pool": "mean"}, (x, y[:5]), None, "same rows"),
        ({"pool": "mean"}, (x[:, 0], y[:, 0]), MASK, "to go with it"),
        ({"pool": "mean"}, (x, y, [4, 4]), None, "neither a pool"),
        ({"pool": "mean", "pairs": [(0, 1)]}, ([x], [y]), None, "among 1 and 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            fk.CKALoss(**options)(*arguments, mask=mask)
