"""A stand-in for a GPU. Its tensors keep their data on the CPU, but say and behave as if they were on cuda:0.

Mixing them with the host's tensors raises, and so does `.numpy()`. Each read of their values by the host is counted.
Convolutions round to TF32 where torch allows that, as it does by default.
A tensor's place is a mark on its storage, so that views, parameters and gradients follow without a class of their own.
"""

import threading
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from fastkernels._native import engine

GPU = torch.device("cuda", 0)
PACKAGES = ("fastkernels", "url_models")
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__format__"}
READS |= {"nonzero", "unique", "bincount", "equal"}  # their result's size or value has to reach the host
READS |= {"linalg_eigh", "linalg_inv", "linalg_solve"}  # which check there that they succeeded
MAY_MIX = {"copy_", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type", "__set__", "to", "__deepcopy__"}
# By address, which a weak reference keeps from reuse. In torch 2.9, an attribute set on a storage doesn't last.
_marked_storages = {}


def on_gpu(value):
    with torch._C.DisableTorchFunction():
        return isinstance(value, Tensor) and value.untyped_storage()._cdata in _marked_storages


def _mark(values):
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor):
            reference = StorageWeakRef(leaf.untyped_storage())
            _marked_storages[reference.cdata] = reference
    return values


def _as_device(value):
    is_name = isinstance(value, str) and value.split(":")[0] in ("cpu", "cuda")
    return torch.device(value) if is_name or (isinstance(value, torch.device) and value.type != "meta") else None


def _in_tf32(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    rounded = ((tensor.detach().view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)
    return tensor + (rounded - tensor.detach())


class StandIn(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        _marked_storages.clear()
        self.reads = Counter()  # by the name of our innermost function

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = options or {}, function.__name__
        if name == "__get__":
            name = function.__self__.__name__
        leaves = tree_leaves((arguments, options))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        involved = any(map(on_gpu, tensors))
        answers = {"device": GPU, "is_cuda": True, "is_cpu": False, "get_device": 0}
        if name in answers and involved:
            return answers[name]
        if name in ("device", "_parse_to"):
            return function(*arguments, **options)
        if name == "pin_memory":
            return arguments[0].clone()
        if involved:
            self._check(name, tensors, options)

        named = next(filter(None, map(_as_device, leaves)), None)
        if name == "to" and isinstance(other := next(iter(arguments[1:]), None), Tensor):
            named = GPU if on_gpu(other) else torch.device("cpu")
        if named and named.type == "cuda" and named.index:
            raise RuntimeError(f"invalid device ordinal: {named}")
        arguments, options = tree_map(lambda leaf: "cpu" if _as_device(leaf) else leaf, (arguments, options))
        if name == "conv2d" and involved and torch.backends.cudnn.conv.fp32_precision == "tf32":
            arguments = (*map(_in_tf32, arguments[:2]), *arguments[2:])
        result = function(*arguments, **options)
        if name in ("copy_", "__setitem__", "__set__"):
            return result
        ends_on_gpu = named.type == "cuda" if named else involved and name != "cpu"
        if involved and (name in READS or not ends_on_gpu):
            self._count_read()
        if isinstance(result, Tensor) and ends_on_gpu != involved and any(result is tensor for tensor in tensors):
            result = result.clone()  # a move, which the CPU had no need for
        elif name == "as_tensor" and ends_on_gpu and not tensors:
            result = result.clone()  # or it would share an array's memory
        return _mark(result) if ends_on_gpu else result

    @staticmethod
    def _check(name, tensors, options):
        if name == "__array__" or (name == "numpy" and not options.get("force")):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        at_home = [tensor for tensor in tensors if not on_gpu(tensor) and tensor.ndim]
        indexes_the_host = name in ("__getitem__", "__setitem__") and not on_gpu(tensors[0])
        if (at_home and name not in MAY_MIX) or indexes_the_host:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")

    def _count_read(self):
        ours = [frame.name for frame in traceback.extract_stack() if set(Path(frame.filename).parts) & set(PACKAGES)]
        self.reads[ours[-1] if ours else ""] += 1


@contextmanager
def standing_in(monkeypatch):
    """Within the block it is this machine's GPU, which `url_models` takes by default. The CPU's kernels serve it, and
    worker threads are on it too."""
    mode, run, run_thread, module = StandIn(), engine.run, threading.Thread.run, engine.load_module("cpu")

    def run_on_the_host(entry, device, *listener, **arguments):
        with torch._C.DisableTorchFunction():
            run(entry, torch.device("cpu"), *listener, **arguments)

    def run_thread_on_it(thread):
        with mode:
            run_thread(thread)

    monkeypatch.setattr(engine, "run", run_on_the_host)
    monkeypatch.setattr(engine, "module_for", lambda device: module)
    monkeypatch.setattr(threading.Thread, "run", run_thread_on_it)
    monkeypatch.setattr("url_models.devices.default_device", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "default_generators", [torch.Generator()])
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: None)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (8 << 30, 8 << 30))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: True)
    with mode:
        yield mode
