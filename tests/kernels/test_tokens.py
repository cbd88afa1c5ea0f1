"""The kernels' choice of tokens, and their reading of layers in place, against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import fastkernels as fk
from fastkernels import reference
from fastkernels._inputs.sequences import POOLS, TokenRule
from fastkernels._native import tokens
from tests.helpers import assert_close, assert_matches_reference, with_gradients

MASK = torch.arange(12) < torch.tensor([12, 5, 7, 9, 12, 2, 6, 8])[:, None]


def check_a_random_rule(seed):
    """Masks with holes and empty samples, and loud tokens of which some are massive."""
    torch.manual_seed(seed)

    def one_of(*choices):
        return choices[torch.randint(len(choices), ())]

    samples, length, pool = one_of(1, 3, 9), one_of(1, 7, 300), one_of(*POOLS)
    lengths = [one_of(0, length, length if pool == "tokens" else 5), length]
    masks = [one_of(None, torch.rand(samples, own) < one_of(0.2, 0.8)) if own else None for own in lengths]
    masks[0] = one_of(masks[0], masks[1]) if lengths[0] == length else masks[0]
    targets, dtype = [], one_of(torch.float32, torch.bfloat16, torch.float64)
    for width in (one_of(5, 32), one_of(70, 300)):
        gains = 1 + 20 * (torch.rand(samples, length, 1) < 0.05) - 1.0 * (torch.rand(samples, length, 1) < 0.1)
        massive = (torch.rand(samples, length, 1) < 0.15) * (torch.arange(width) == 3) * 900 * torch.rand(length, 1)
        targets.append((torch.randn(samples, length, width) * gains + massive).to(dtype))
    rule = TokenRule(*masks, samples, lengths, pool, one_of(0, 0, 2), 0 if pool in POOLS[2:] else one_of(1.5, 3.0))
    *flags, soundness = tokens._choose_tokens(targets, *rule)
    *expected, expected_soundness = reference.kept_tokens(targets, rule)
    assert all(map(torch.equal, flags, expected)) and soundness.isnan() == expected_soundness.isnan()


@given(st.integers(0, 10**6))
def test_any_rule(seed):
    check_a_random_rule(seed)


def test_rules_on_every_path(target):
    for seed in range(12):
        check_a_random_rule(seed)


def test_coordinates_that_tie_share_their_places(target):
    """Every coordinate of a constant token has as many votes, so none of them is massive."""
    y = torch.randn(8, 12, 64).index_fill(1, torch.tensor([4]), 50.0)
    assert not tokens.massive_tokens(y, None, 3.0).any()


@pytest.mark.parametrize("pool", POOLS)
def test_layers_of_several_widths_and_formats(target, tiles, pool):
    mask, base = MASK.to(torch.empty(0).device), torch.randn(8, 12, 300)
    xs = [base[..., :17].bfloat16(), base[..., :264].bfloat16(), base[..., 5:9].half(), base[..., :40]]
    y, loss = base[..., :24].tanh(), fk.CKALoss(pool=pool, reduction="none")
    spoiled = [x.where(mask[..., None], torch.nan) for x in xs]
    found = with_gradients(lambda y, *xs: 64 * loss(xs, y, mask=mask), y, *spoiled)
    with fk.use_backend("reference"):
        exact = with_gradients(lambda y, *xs: 64 * loss(xs, y, mask=mask), y.double(), *(x.double() for x in xs))
    for actual, expected, tolerance in zip(found, exact, (5e-4, 1e-2, 1e-2, 1e-2, 1e-2, 1e-4), strict=True):
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("real", [100, 270])
def test_whole_tiles_of_padding(target, tiles, real):
    x, mask = torch.randn(4, 128, 6), (torch.randperm(512) < real).view(4, 128)
    assert_matches_reference(lambda x, y: fk.CKALoss(pool="tokens")([x, x], [y, x.sin()], mask=mask), x, x.tanh())


def test_each_layer_keeps_its_own_width_in_the_polynomial_kernel(target):
    x, y = torch.randn(2, 20, 9, dtype=torch.float64)
    found = fk.HSICLoss(kernel="polynomial", reduction="none")([x[:, :2], x], [y, y[:, :3]])
    assert_close(found, [fk.hsic(x[:, :2], y, kernel="polynomial"), fk.hsic(x, y[:, :3], kernel="polynomial")], 1e-9)


@pytest.mark.parametrize("kernel", ["rbf", "energy"])
def test_labels_and_too_few_rows_on_every_path(target, kernel):
    x, tags, loss = torch.randn(8, 12, 6), torch.randint(3, (8, 12)), fk.HSICLoss(pool="tokens", kernel=kernel)
    mask, three = MASK.to(x.device), (torch.arange(96) > 92).view(8, 12)
    assert_matches_reference(lambda x: loss([x, x.tanh()], tags, mask=mask), x)
    for y in (tags, x):
        found = with_gradients(lambda x, y=y: loss(x, y, mask=three), x.where(three[..., None], torch.nan))
        assert not any(result.any() for result in found)


def test_more_layers_than_one_launch_carries(target):
    xs, y, mask = torch.randn(45, 8, 12, 3), torch.randn(8, 12, 2), MASK.to(torch.empty(0).device)
    assert_matches_reference(lambda xs: fk.CKALoss(pool="mean", reduction="none")(list(xs), y, mask=mask), xs)


def test_layers_with_tokens_of_their_own():
    xs, y = [torch.randn(8, 12, 5), torch.randn(8, 3, 7), torch.randn(8, 4)], torch.randn(8, 6, 5)
    found = fk.CKALoss(pool="mean", reduction="none", skip_first=1)(xs, y)
    assert_close(found, [1 - fk.cka(x[:, 1:].mean(1) if x.ndim == 3 else x, y[:, 1:].mean(1)) for x in xs], 1e-5)


@pytest.mark.parametrize("pool", ["tokens", "mean"])
def test_every_kind_of_derivative(pool):
    mask, (x, y) = MASK[:5, :3].triu(-2), torch.randn(2, 5, 3, 2, dtype=torch.float64)

    def loss(x, y, sigma):
        return fk.CKALoss(pool=pool, sigma=sigma, reduction="none")([x, x, y], [y, x.sin(), x], mask=mask)

    inputs = [tensor.requires_grad_() for tensor in (x, y, torch.tensor([1.3, 0.8, 2.0], dtype=torch.float64))]
    assert torch.autograd.gradcheck(loss, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, inputs, fast_mode=True)
    assert_close(torch.func.jacrev(loss)(*inputs), torch.autograd.functional.jacobian(loss, tuple(inputs))[0], 1e-9)


class Recorded(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.calls.append((op, args, result))
        return result


@pytest.mark.parametrize("pool", POOLS)
def test_a_masked_loss_copies_no_activation_in_torch(device, pool):
    xs = [torch.randn(8, 12, 64, device=device).bfloat16().requires_grad_() for _ in range(4)]
    ys, mask, loss = [x.detach().tanh() for x in xs], MASK.long().to(device), fk.CKALoss(pool=pool)
    with Recorded() as recorded:
        torch.autograd.grad(loss(xs, ys, mask=mask), xs)
    assert len(recorded.calls) <= 20
    assert all(out.numel() < xs[0].numel() for _, _, out in recorded.calls if isinstance(out, torch.Tensor))


def test_opcheck(device):
    xs = [torch.randn(8, 12, width, device=device, requires_grad=True) for width in (3, 32)]
    with Recorded() as recorded:
        fk.CKALoss(pool="mean")(xs, xs[1].detach(), mask=MASK.to(device)).backward()
    calls = {op: args for op, args, _ in recorded.calls if op.namespace == "fastkernels"}
    assert len(calls) == 4
    for op, args in calls.items():
        torch.library.opcheck(op, args)
