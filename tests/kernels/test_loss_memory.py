"""`memory=`: the rows of earlier calls join each batch."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastkernels as fk
from tests.helpers import assert_close, related, with_gradients


@pytest.fixture
def rows():
    return related(40, 6, 3, torch.float64)


@pytest.mark.parametrize(("loss", "y_width"), [(fk.CKALoss, 3), (fk.HSICLoss, 0)])
@pytest.mark.parametrize("sizes", [[4] * 10, [1, 2, 7, 25, 5]], ids=["even", "uneven"])
def test_it_is_the_loss_of_the_last_rows(device, loss, y_width, sizes):
    (x, y), remembering, end = (side.to(device) for side in related(40, 6, y_width, torch.float64)), loss(memory=10), 0
    for size in sizes:
        start, end, first = end, end + size, max(0, end - 10)
        value, gradient = with_gradients(lambda x, y=y[start:end]: remembering(x, y), x[start:end])
        if end < 4:
            assert value == 0 and not gradient.any()
            continue
        expected, whole = with_gradients(lambda x, y=y[first:end]: loss()(x, y), x[first:end])
        assert_close(value, expected, 1e-9)
        assert_close(gradient, whole[-size:] * (end - first) / size, 1e-9)


def test_accumulated_steps_approach_one_large_batch():
    x, y = related(256, 6, 3)
    weight, loss = torch.eye(6).requires_grad_(), fk.CKALoss(memory=252)
    (expected,) = torch.autograd.grad(fk.CKALoss()(x @ weight, y), weight)
    for counts in (0, 1):  # the first epoch fills the memory. Later rows differ a little, as a student's would
        for some, others in zip(x.split(4), y.split(4), strict=True):
            (counts * loss((some + 1e-5 * counts) @ weight, others) / 64).backward()
    assert_close(weight.grad, expected, 1e-3)


def test_padding_and_massive_tokens_are_not_remembered():
    x, y = torch.randn(2, 6, 5, 32, dtype=torch.float64)
    mask, massive = torch.arange(5) < torch.tensor([5, 4, 3, 5, 4, 5])[:, None], y.clone()
    massive[:, 0, 7] = 3000
    spoiled, loss = x.where(mask[..., None], torch.nan), fk.CKALoss(pool="tokens", memory=100, reduction="none")
    for part in (slice(0, 3), slice(3, 6)):
        found = loss(spoiled[part], [y[part], massive[part]], mask=mask[part])
    assert_close(found, fk.CKALoss(pool="tokens", reduction="none")(x, [y, massive], mask=mask), 1e-9)


def test_eval_mode_an_overflow_and_a_reset_leave_no_trace(rows):
    (x, y), loss, plain = rows, fk.CKALoss(memory=30), fk.CKALoss()
    with torch.inference_mode():
        loss(x[30:], y[30:])
    loss(x[:8], y[:8])
    assert loss.eval()(x[20:], y[20:]) == plain(x[20:], y[20:])
    assert loss.train()(x[20:] / 0, y[20:]).isnan()
    for twin in (copy.deepcopy(loss), pickle.loads(pickle.dumps(loss)), loss):
        assert_close(twin(x[8:12], y[8:12]), plain(x[:12], y[:12]), 1e-9)
    assert not loss.state_dict()
    loss.reset_memory()
    assert_close(loss(x[20:], y[20:]), plain(x[20:], y[20:]), 1e-9)


def trained(call, x, y, at_once=1):
    """The values and gradients of five steps, each of which has so many calls before its backward pass."""
    found = []
    for xs, ys in zip(x.view(5, at_once, -1, 6), y.view(5, at_once, -1, 3), strict=True):
        xs = xs.clone().requires_grad_()
        value = sum(map(call, xs, ys))
        value.backward()
        found += [value[None], xs.grad.flatten()]
    return torch.cat(found)


@pytest.mark.parametrize("at_once", [1, 2])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_a_call_as_it_was(rows, reentrant, at_once):
    loss = fk.CKALoss(memory=12)
    found = trained(lambda x, y: checkpoint(loss, x, y, use_reentrant=reentrant), *rows, at_once)
    assert_close(found, trained(fk.CKALoss(memory=12), *rows, at_once), 1e-9)


def test_even_if_the_repeat_has_other_bits(rows):
    loss = fk.CKALoss(memory=12)

    def noisy(x, y):
        return loss(x + 1e-5 * torch.randn_like(x), y)

    found = trained(lambda x, y: checkpoint(noisy, x, y, use_reentrant=False, preserve_rng_state=False), *rows)
    assert_close(found, trained(fk.CKALoss(memory=12), *rows), 1e-3)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("checkpointed", ["nowhere", "outside", "inside"])
def test_compiled(rows, backend, checkpointed):
    torch.compiler.reset()
    loss = fk.CKALoss(memory=12)

    def saving(function):
        return lambda x, y: checkpoint(function, x, y, use_reentrant=False)

    if checkpointed == "inside":  # where the first call, which makes the memory, can't be part of a graph
        call = torch.compile(saving(loss), backend=backend)
    else:
        call = torch.compile(loss, backend=backend, fullgraph=True)
    found = trained(saving(call) if checkpointed == "outside" else call, *rows)
    assert_close(found, trained(fk.CKALoss(memory=12), *rows), 1e-9)


def test_mistakes_are_named(rows):
    (x, y), loss = rows, fk.CKALoss(memory=8)
    loss(x, y)
    for call, message in [
        (lambda: loss(y, x), "reset_memory"),
        (lambda: loss(x, y, [20, 20]), "nor a memory"),
        (lambda: loss(x, (y[:, 0] > 0).numpy().astype(str)), "the same number in every batch"),
        (lambda: loss(y[:, 0] > 0, x), "the same number in every batch"),
        (lambda: fk.CKALoss(memory=8, batched=True), "can't go with batched"),
        (lambda: fk.CKALoss(memory=-1), "memory: expected a whole number"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
