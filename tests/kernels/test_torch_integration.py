"""The operations under autograd, torch.func, torch.compile, autocast and the backends."""

import runpy
import signal
import subprocess
import sys
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastkernels as fk
from fastkernels._native import choice, engine, torch_state
from tests.helpers import assert_close, related, with_gradients

FUNCTIONS = {
    "cka": lambda x, y, sigma: fk.cka(x, y, sigma=sigma),
    "ragged": lambda x, y, sigma: fk.hsic(x, y, sigma=(sigma, 2.0), kernel="imq", sizes=[4, 5]),
    "variance": lambda x, y, sigma: fk.hsic_with_variance(x, y, sigma=sigma)[1],
    "power": lambda x, y, sigma: fk.search_bandwidth(x, y, sigma=sigma, scales=[0.5, 2]).power,
    "mokd": lambda x, y, sigma: fk.mokd_loss(x, y, scale_zy=1.0, scale_zz=0.5, gamma=3, sigma=sigma),
    "median": lambda x, y, sigma: fk.cka(x, y, scale=sigma, median_grad=True),
}
EACH = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@pytest.fixture
def inputs(device):
    return [tensor.to(device) for tensor in (*related(9, 3, 2, torch.float64), torch.tensor(1.3, dtype=torch.float64))]


@EACH
def test_gradcheck(function, inputs):
    assert torch.autograd.gradcheck(function, [argument.requires_grad_() for argument in inputs], atol=1e-9, rtol=1e-5)


def test_opcheck(inputs):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "fastkernels":
                calls.append((op, args))
            return op(*args, **kwargs or {})

    x, y, _ = inputs
    with Record():
        for name in ("ragged", "variance"):
            with_gradients(FUNCTIONS[name], *inputs)
        with_gradients(fk.cka, x.bfloat16(), y.half())
        fk.cka_matrix([x])
        fk.fit_projection(x, (y[:, 0] > 0).long(), steps=2)
    assert {op.name().removeprefix("fastkernels::") for op, _ in calls} == {
        "dependence",
        "half_dependence",
        "centred_kernel",
        "fit_projection",
    }
    for op, args in calls:
        torch.library.opcheck(op, args)


COMPILED = FUNCTIONS | {
    "module": lambda x, y, sigma: fk.CKALoss()(x * sigma, y, [4, 5]),
    "module-sigmas": lambda x, y, sigma: fk.CKALoss(sigma=(1, 2))(x * sigma, y),
    "batched": lambda x, y, sigma: fk.cka(x.view(3, 3, 3), y.view(3, 3, 2), sigma=sigma, unbiased=False),
    "vmap": lambda x, y, sigma: torch.vmap(lambda x: fk.cka(x, y, sigma=sigma))(torch.stack([x, x.sin()])),
    "labels": lambda x, y, sigma: fk.hsic(x * y[:, :1], (y[:, 1] > 0).long(), scale=2, sigma=sigma),
    "feature-space": lambda x, y, sigma: fk.cka((x * sigma).sin().repeat(99, 1), y.repeat(99, 1), kernel="linear"),
}


@pytest.mark.parametrize("function", COMPILED.values(), ids=COMPILED)
def test_compiles_whole(function, inputs):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for actual, expected in zip(with_gradients(compiled, *inputs), with_gradients(function, *inputs), strict=True):
        assert_close(actual, expected, 1e-12)


@pytest.mark.slow
def test_inductor_with_dynamic_shapes(device):
    def step(x, y, labels):
        scale = fk.search_bandwidth(x, labels).scale
        return fk.CKALoss()(x.tanh(), y) + fk.mokd_loss(x, labels, scale_zy=scale, scale_zz=scale, gamma=3.0)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for n in (20, 33):
        inputs = [tensor.to(device) for tensor in (*related(n, 5, 3), torch.arange(n) % 3)]
        for actual, expected in zip(with_gradients(compiled, *inputs), with_gradients(step, *inputs), strict=True):
            assert_close(actual, expected, 1e-4)


@EACH
def test_vmap_and_func_grad(function, inputs):
    x, y, sigma = inputs
    xs = torch.stack([x, x.square(), x.sin()], 1)

    def total(x, sigma):
        return function(x, y, sigma).sum()

    expected = [
        torch.stack(column) for column in zip(*(with_gradients(total, x, sigma) for x in xs.unbind(1)), strict=True)
    ]
    per_item = torch.vmap(torch.func.grad(total, (0, 1)), (1, None))(xs, sigma)
    assert_close(torch.vmap(total, (1, None))(xs, sigma), expected[0], 1e-12)
    assert_close(per_item[0], expected[1], 1e-12)
    assert_close(per_item[1], expected[2], 1e-12)
    outside = with_gradients(lambda xs: torch.vmap(total, (1, None))(xs, sigma).sum(), xs)[1]
    assert_close(outside.movedim(1, 0), expected[1], 1e-12)
    jacobian = torch.autograd.functional.jacobian(lambda x: function(x, y, sigma), x)
    assert_close(torch.func.jacrev(function)(x, y, sigma), jacobian, 1e-12)


def test_reference_has_second_derivatives(inputs):
    with fk.use_backend("reference"):
        assert torch.autograd.gradgradcheck(FUNCTIONS["cka"], [argument.requires_grad_() for argument in inputs])


def test_strided_inputs_and_modes(inputs):
    x, y, _ = inputs
    expected = with_gradients(fk.cka, x, y)
    strided = with_gradients(fk.cka, x.T.contiguous().T, y.repeat_interleave(2, 1)[:, ::2])
    assert all(map(torch.equal, strided, expected))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            value = fk.cka(x.requires_grad_(), y)
        assert value == expected[0]
        assert not value.requires_grad


def test_backward_twice(inputs):
    x = inputs[0].requires_grad_()
    value = fk.cka(x, inputs[1])
    first = torch.autograd.grad(value, x, retain_graph=True)[0].mul_(2)
    assert torch.equal(first, torch.autograd.grad(2 * value, x)[0])


def test_calls_from_several_threads():
    pairs = [related(150 + number, 30, 4) for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(torch.stack(list(pool.map(lambda pair: fk.cka(*pair), pairs))), [fk.cka(*p) for p in pairs], 1e-6)


def test_loss_module():
    x, y = related(20, 3, 2)
    loss = fk.CKALoss(sigma=torch.nn.Parameter(torch.tensor(2.0)), reduction="sum")
    value = loss(x, y, sizes=[12, 8])
    value.backward()
    assert value == (1 - fk.cka(x, y, sigma=2.0, sizes=[12, 8])).sum()
    (sigma,) = loss.parameters()
    above, below = (
        -fk.cka(x.double(), y.double(), sigma=bandwidth, sizes=[12, 8]).sum() for bandwidth in (2.0001, 1.9999)
    )
    assert_close(sigma.grad, (above - below) / 0.0002, 1e-4)
    assert fk.CKALoss(batched=True, reduction="none")(x.view(2, 10, 3), y.view(2, 10, 2)).shape == (2,)


def test_missing_kernels_warn_once_or_raise(monkeypatch):
    def missing(device):
        raise engine.UnavailableError("the driver is too old")

    x, y = related(20, 3, 2)
    expected = fk.cka(x, y)
    monkeypatch.setattr(engine, "module_for", missing)
    monkeypatch.setattr(choice, "_warned", set())
    with pytest.raises(RuntimeError, match="too old"):
        fk.cka(x, y)
    with fk.use_backend("auto"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(fk.cka(x, y), expected, 1e-6)
        fk.hsic(x, y)
    assert ["too old" in str(warning.message) for warning in caught] == [True]


@pytest.mark.skipif(not torch_state._has_stash, reason="this torch hands no objects on to a backward pass")
def test_checkpointed_backward_keeps_its_backend(inputs):
    x, y, _ = inputs
    with fk.use_backend("reference"):
        value = checkpoint(fk.cka, x.requires_grad_(), y, use_reentrant=False)
        choice._choice.name = "auto"  # as on the thread that runs a GPU's backward pass
        gradient = torch.autograd.grad(value, x)[0]
    assert_close(gradient, with_gradients(fk.cka, x, y)[1], 1e-10)


def test_without_torchs_private_state(inputs, monkeypatch):
    expected = with_gradients(FUNCTIONS["ragged"], *inputs)
    with monkeypatch.context() as renamed:
        for name in ("_are_functorch_transforms_active", "_autograd", "_functorch", "_stash_obj_in_tls"):
            renamed.delattr(torch._C, name)
        found = runpy.run_path(torch_state.__file__)
    for name in ("is_plain_eager", "may_overwrite_saved", "inherited", "handed_to_backward"):
        monkeypatch.setattr(torch_state, name, found[name])
    assert not torch_state.is_plain_eager(inputs[0])
    with fk.use_backend("native"):
        assert all(map(torch.equal, with_gradients(FUNCTIONS["ragged"], *inputs), expected))


@pytest.mark.parametrize("call", [fk.cka, lambda x, y: fk.fit_projection(x[:300], y[:300], steps=10**7)])
def test_a_signal_stops_a_long_call(call):
    """Either call would take minutes. One that ignored signals would run the handler once, on its return."""
    places = Counter()

    def interrupt(_, frame):
        places[frame, frame.f_lasti] += 1
        if places[frame, frame.f_lasti] == 3:  # so from within one native call, with its work unfinished
            raise KeyboardInterrupt

    x, labels = related(400_000, 8, 0)
    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
    try:
        with pytest.raises(KeyboardInterrupt):
            call(x, labels)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert_close(fk.cka(x[:50], x[:50]), 1, 1e-6)


def test_self_check_and_light_import():
    code = (
        "import sys, torch; before = set(sys.modules); import fastkernels.__main__ as check\n"
        "assert not {'matplotlib', 'sklearn', 'PIL', 'torchvision'} & (set(sys.modules) - before)\n"
        "sys.exit(check.main())"
    )
    assert "self-check passed" in subprocess.check_output([sys.executable, "-c", code], text=True)
