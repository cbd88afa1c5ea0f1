"""Which device to use, and this process's place among several."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from url_models.errors import UserError, first_line

Item = TypeVar("Item")
DeviceLike = str | torch.device | None
# Processes finish their shares of an evaluation far apart, and NCCL's own limit is ten minutes.
# Torchrun stops the others at once if one fails.
_LONGEST_WAIT = timedelta(days=7)


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def choose_device(device: DeviceLike = None) -> torch.device:
    """The named device, or the best one present. Under torchrun, each process takes its own GPU."""
    if device is None:
        device = default_device()
    try:
        chosen = torch.device(device)
        if chosen.type == "cuda" and chosen.index is None:
            chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        probe = torch.zeros(1, device=chosen)
        probe.cpu()  # which the meta device can't do
    except Exception as error:  # each of torch's backends has its own way to be absent
        raise UserError(f"Can't use the device {str(device)!r}: {first_line(error)}. Try 'cpu'.") from error
    try:
        return probe.double().device
    except (TypeError, RuntimeError) as error:  # as on Apple's GPUs
        raise UserError(f"The device {str(device)!r} has no float64, which the heads need. Use 'cpu'.") from error


def to_device(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy values from the host, without waiting for a GPU's earlier work."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn TF32 off within the block.

    Torch allows cuDNN to round float32 by default, which moves probabilities by up to 2e-3.
    """
    switches: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    with ExitStack() as restore:
        for switch in switches:
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "ieee"
        yield


def in_bfloat16(device: torch.device, enabled: bool) -> AbstractContextManager[Any]:
    """Return mixed precision if it is `enabled`. Otherwise any autocast of the caller's own stays as it is."""
    return torch.autocast(device.type, torch.bfloat16) if enabled else nullcontext()


def is_bfloat16_fast(device: torch.device) -> bool:
    """Say whether the device multiplies matrices faster in bfloat16: a GPU from Ampere on, or a CPU with AVX-512 BF16.

    Every CPU with AMX has those instructions too.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def place(network: nn.Module, device: torch.device) -> nn.Module:
    """Move a network to the device, with the channels last in memory, where convolutions are fastest."""
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(item: Item) -> list[Item]:
    """Every process's item, in rank order."""
    items = [item] * world_size()
    if len(items) > 1:
        dist.all_gather_object(items, item)
    return items


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join torchrun's other processes, unless there are none or the caller has joined them already."""
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_LONGEST_WAIT)
    try:
        yield
    finally:
        dist.destroy_process_group()
