"""CKA as it is trained with: in half precision, on tensor cores, and inside a transformer's step."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fastkernels as fk
from bench import baselines
from bench.inputs import exact_gradient, exactly, features, gradient


def relu_features(n, d, device, dtype):
    x = torch.randn(n, d, device=device)
    return x.relu().to(dtype).requires_grad_(), (x + torch.randn_like(x)).relu().to(dtype)


@pytest.mark.parametrize("precision", ["bfloat16"], indirect=True)
@pytest.mark.parametrize(("n", "d"), [(448, 4096), (64, 65_536), (2048, 512)])
def test_half_input(device, compare, precision, n, d):
    """Where a processor has no bfloat16 products, PyTorch does better to widen its input than to autocast."""
    x, y = relu_features(n, d, device, precision.dtype)
    eager = precision.autocast(device)(baselines.cka)
    contenders = {
        "ours": gradient(fk.cka, x, y),
        "eager": gradient(eager, x, y),
        "widened": gradient(lambda x, y: baselines.cka(x.float(), y.float()), x, y),
        "ours in float32": gradient(fk.cka, x.detach().float().requires_grad_(), y.float()),
    }
    with torch.no_grad():
        ours, theirs = (abs(function(x, y).double() / exactly(fk.cka, x, y) - 1) for function in (fk.cka, eager))
    assert ours < 1e-4
    options = {"exact": exact_gradient(fk.cka, x, y), "bounds": precision.bounds, "flops": 4 * n * n * d}
    benchmarks = compare(f"CKA, bfloat16, n = {n:,}, d = {d:,}", contenders, **options, budget=2)
    benchmarks["ours"].extra_info["remark"] = (
        f"error of the value {ours:.0e}; eager's {theirs:.0e}, and of its gradient "
        f"{benchmarks['eager'].extra_info['error']:.0e}"
    )


@pytest.mark.parametrize("precision", ["float32", "TF32", "bfloat16"], indirect=True)
@pytest.mark.parametrize(("n", "d"), [(16_384, 512), (50_000, 512), (256, 200_000)])
def test_large_on_a_gpu(device, compare, precision, n, d):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    x, y = relu_features(n, d, device, precision.dtype)
    fits = 32 * n * n < torch.cuda.get_device_properties(device).total_memory  # eager's matrices and median's indices
    eager = precision.autocast(device)(baselines.cka) if fits else None
    contenders = {"ours": gradient(fk.cka, x, y), "eager": gradient(eager, x, y)}
    compare(f"CKA, {precision.name}, n = {n:,}, d = {d:,}", contenders, flops=4 * n * n * d)
    baselines.forget_triangles()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"], indirect=True)
def test_transformer_step(device, compare, precision):
    """Forward, backward and AdamW. Each of four layers' tokens is matched to a teacher's by CKA."""
    sequences, length, width = (32, 128, 512) if device.type == "cuda" else (16, 64, 128)
    tokens = sequences * length
    layers = nn.ModuleList(
        nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True, device=device) for _ in range(4)
    )
    optimiser = torch.optim.AdamW(layers.parameters(), 1e-5, fused=True)
    inputs, labels = torch.randn(sequences, length, width, device=device), torch.arange(sequences, device=device)
    teachers = [features(tokens, width, device)[1].to(precision.dtype) for _ in layers]

    def step_with(cka):
        def step():
            with precision.autocast(device):
                hidden, loss = inputs, 0
                for layer, teacher in zip(layers, teachers, strict=True):
                    hidden = layer(hidden)
                    loss += 1 - cka(hidden.flatten(0, 1).to(precision.dtype), teacher)
                loss += functional.cross_entropy(hidden.mean(1), labels)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()

        return step

    contenders = {"ours": step_with(fk.cka), "eager": step_with(baselines.cka), "no CKA": step_with(lambda x, y: 0)}
    compare(f"Transformer step, {precision.name}, {tokens:,} tokens of width {width}, CKA on 4 layers", contenders)
