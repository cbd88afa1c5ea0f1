"""`python -m fastkernels`: what was built, what is in use, and a self-check on each device."""

import sys

import torch
from torch import Tensor

import fastkernels as fk
from fastkernels._native import engine

TOLERANCE = 1e-4


def _exercise(device: torch.device, backend: str) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(151, 19, generator=generator).to(device).requires_grad_()
    labels = (x[:, 0] > 0).long() + (x[:, 1] > 0)
    large = torch.randn(600, 3000, generator=generator).to(device)  # enough for a GPU to hand its products to cuBLAS
    with fk.use_backend(backend):
        of_large = fk.cka(large.requires_grad_(), large.detach()[:, :40])
        values = fk.cka(x, x.detach()[:, :7].tanh(), sizes=[120, 31])
        power = fk.search_bandwidth(x, labels).power
        weights = [fk.fit_projection(x, labels, loss=loss, steps=2).weight for loss in ("mokd", "centroid")]
        tokens, mask = large.view(60, 50, 600), large.detach()[:60, :50] > 0
        linear_and_masked = [
            fk.cka(large.view(-1, 60)[:1500], large.view(-1, 60)[:1500, :20].tanh(), kernel="linear"),
            *(
                fk.CKALoss(pool=pool)([tokens[:8]] * 2, tokens[:8, :, :40], mask=mask[:8])
                for pool in ("tokens", "mean")
            ),
        ]
        return [
            values,
            power,
            *torch.autograd.grad(values.sum(), x),
            fk.cka_matrix([x.detach(), labels.float()]),
            *weights,
            of_large,
            *torch.autograd.grad(of_large, large),
            fk.cka(large.bfloat16(), large[:, :40].bfloat16()),
            *linear_and_masked,
            *torch.autograd.grad(linear_and_masked, large),
        ]


def check(device: torch.device) -> bool:
    """Compare the native kernels with the reference, and print the outcome."""
    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    try:
        pairs = zip(_exercise(device, "native"), _exercise(device, "reference"), strict=True)
        errors = torch.stack([((ours - exact).norm() / exact.norm()).detach() for ours, exact in pairs])
    except engine.UnavailableError as cause:
        print(f"{name}: FAILED, only the reference runs: {cause}")
        return False
    passed = bool(errors.max() < TOLERANCE)
    print(f"{name}: self-check {'passed' if passed else 'FAILED'}, relative error {errors.max():.1e}")
    return passed


def describe(device_type: str) -> str:
    try:
        module = engine.load_module(device_type)
    except engine.UnavailableError as cause:
        return str(cause)
    if device_type == "cuda":
        return f"built by CUDA {module.TOOLKIT} for {module.ARCHITECTURES}" + (
            "" if torch.cuda.is_available() else "; torch sees no GPU"
        )
    threads = f"{torch.get_num_threads()} threads" if module.THREADED else "1 thread (built without OpenMP)"
    return f"{engine.cpu_path()} in use, of {', '.join(module.PATHS)}; {threads}"


def main() -> int:
    print(f"fastkernels {fk.__version__}, torch {torch.__version__}")
    try:
        print(f"CPU kernels: {describe('cpu')}\nCUDA kernels: {describe('cuda')}")
    except ValueError as error:
        sys.exit(str(error))
    devices = [torch.device("cpu"), *(torch.device("cuda", number) for number in range(torch.cuda.device_count()))]
    failures = sum(not check(device) for device in devices)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
