"""Every use of torch's private state.

Torch may rename any of it. Each answer then falls back to the safe one, which takes the dispatcher's way, and copies
where it would have worked in place.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def _private(path: str, otherwise: Any) -> Callable[..., Any]:
    """The function at this path under torch._C or, if it is gone, one that returns `otherwise`."""
    try:
        return reduce(getattr, path.split("."), torch._C)  # type: ignore[return-value]
    except AttributeError:
        return lambda *_: otherwise


_transforms_active = _private("_are_functorch_transforms_active", True)
_dispatch_modes = _private("_len_torch_dispatch_stack", 1)
_tracing = _private("_get_tracing_state", True)
_keeps_graph = _private("_autograd._get_current_graph_task_keep_graph", True)
_is_legacy_batched = _private("_functorch.is_legacy_batchedtensor", True)
_graph_task = _private("_current_graph_task_id", -1)

# Objects that torch hands on to the threads that run a backward pass. Using them needs all four functions.
_STASH = ("_is_key_in_tls", "_get_obj_in_tls", "_stash_obj_in_tls", "_remove_obj_from_tls")
_has_stash = all(hasattr(torch._C, name) for name in _STASH)
_is_stashed, _get_stashed, _stash, _unstash = (_private(name, None) for name in _STASH)


def is_plain_eager(*tensors: Tensor | None) -> bool:
    """Say whether nothing traces, transforms or intercepts this call, so that a kernel may be called directly."""
    if torch.compiler.is_compiling() or _transforms_active() or _dispatch_modes() or _tracing():
        return False
    return all(
        tensor is None or (type(tensor) is Tensor and not tensor.is_meta and not tensor.is_neg()) for tensor in tensors
    )


def is_captured(tensor: Tensor) -> bool:
    """Say whether work on this tensor is being recorded in a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def in_forward_mode() -> bool:
    """Say whether forward-mode derivatives are being taken, as `torch.func.jvp` and `torch.func.hessian` do."""
    return not torch.compiler.is_compiling() and getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0


def may_overwrite_saved(cotangent: Tensor) -> bool:
    """Say whether the running backward pass is the last use of its saved tensors, and can scale them in place."""
    last_use = not (_keeps_graph() or torch.is_grad_enabled())
    return last_use and is_plain_eager(cotangent) and not _is_legacy_batched(cotangent)


def is_transformed() -> bool:
    """Say whether a transform of `torch.func`, or forward mode, is at work. They can't take our ops on lists."""
    return bool(_transforms_active()) or in_forward_mode()


def is_batched(cotangent: Tensor) -> bool:
    """Say whether the running backward pass may have a batch of cotangents, as a vectorised Jacobian's does."""
    return bool(_transforms_active() or _is_legacy_batched(cotangent))


def in_inference_mode() -> bool:
    return not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()


def in_backward() -> bool:
    """Say whether eager code is running within a backward pass, as checkpointing's repeat of a call does."""
    return not torch.compiler.is_compiling() and bool(_graph_task() != -1)


def constant_when_compiled(function: Function) -> Function:
    """Do as `torch.compiler.assume_constant_result` does, which sets the same mark but takes seconds to import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def inherited(key: str) -> Any:
    """Return what `handed_to_backward` holds under this key, in this thread or backward's caller, or None."""
    return _get_stashed(key) if _has_stash and not torch.compiler.is_compiling() and _is_stashed(key) else None


@contextmanager
def handed_to_backward(key: str, value: Any) -> Iterator[None]:
    """Within the block, `inherited(key)` gives the value, also on a device's own autograd thread."""
    if not _has_stash or torch.compiler.is_compiling():
        yield
        return
    previous = inherited(key)
    _stash(key, value)
    try:
        yield
    finally:
        _unstash(key) if previous is None else _stash(key, previous)
