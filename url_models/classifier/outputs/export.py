"""A classifier as one graph from pixels to probabilities, for ONNX and torch.export."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.backbones.checks import probe_image
from url_models.backbones.embedder import Embedder
from url_models.classifier.fit.familiarity import Familiarity
from url_models.classifier.fit.fitted import Fitted
from url_models.data.framing import Framing
from url_models.data.preprocessing import Preprocessing
from url_models.devices import without_tf32
from url_models.errors import UserError, first_line, is_out_of_memory, require_choice
from url_models.methods.heads.svm import SupportVectors
from url_models.methods.refitted import Refitted
from url_models.methods.task import Scorer
from url_models.storage.writer import atomic_files, claim

_TOLERANCE = 1e-3
_MOST_ONNX_BYTES = 1_900_000_000  # of weights within the file, which as a whole can't reach 2 GiB
Runner = Callable[[np.ndarray], np.ndarray]  # from pixels to probabilities


class _AsModule(nn.Module):
    """Holds a scorer or a familiarity, with its tensors as buffers, so that they move and export with the module."""

    def __init__(self, function: Scorer | Familiarity) -> None:
        super().__init__()
        self.function = function
        for name, value in vars(function).items():
            if isinstance(value, Tensor):
                self.register_buffer(name, value.clone(memory_format=torch.contiguous_format))
            elif isinstance(value, Scorer | Familiarity):
                self.add_module(name, _AsModule(value))

    def forward(self, rows: Tensor) -> Tensor:
        function = copy.copy(self.function)
        vars(function).update(dict(self.named_buffers(recurse=False)) | dict(self.named_children()))
        return function(rows)


class _Rows(nn.Module):
    """Maps pixels to the rows that a head takes."""

    def __init__(self, embedder: Embedder, fitted: Fitted) -> None:
        super().__init__()
        self.framings, self.rows = list(map(_framing, embedder.backbones)), fitted.rows
        self.embedder = copy.deepcopy(embedder)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.rows(self.embedder([framing.as_graph(pixels) for framing in self.framings]))


def _framing(backbone: Backbone) -> Framing:
    found = backbone.preprocess
    if not isinstance(found, Preprocessing):
        raise UserError(
            "This classifier's preprocessing is Python code, which can't be exported. "
            "Fit it again with --resize squash, pad or crop."
        )
    return found if isinstance(found, Framing) else Framing(found.size, found.resize, found.colours)


class Graph(nn.Module):
    """Maps (n, h, w, 3) uint8 to probabilities and familiarity, which is NaN for a classifier that has none."""

    def __init__(self, embedder: Embedder, fitted: Fitted) -> None:
        super().__init__()
        if isinstance(fitted.scorer, Refitted | SupportVectors):
            raise UserError(
                f"The head of {fitted.method.name} can't be exported. Fit with another method, such as auto."
            )
        self.rows = _Rows(Embedder([fitted.tuned]) if isinstance(fitted.tuned, Backbone) else embedder, fitted)
        self.head = _AsModule(fitted.scorer)
        self.familiarity, self.targets = fitted.familiarity and _AsModule(fitted.familiarity), fitted.targets
        self.untuned_rows = _Rows(embedder, fitted) if fitted.tuned and fitted.familiarity else None
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        device = next(chain(self.parameters(), self.buffers()), pixels).device
        if pixels.device != device:  # a classifier takes a GPU unasked, so its caller may not know where this is
            probabilities, familiarity = self.forward(pixels.to(device))
            return probabilities.to(pixels.device), familiarity.to(pixels.device)
        rows = self.rows(pixels)
        probabilities = self.targets.probabilities(self.head(rows))
        if not self.familiarity:
            return probabilities, probabilities[:, 0] * torch.nan
        return probabilities, self.familiarity(self.untuned_rows(pixels) if self.untuned_rows else rows)


def write(path: Path, graph: nn.Module, fitted: Fitted, predict: Runner, inputs: list[str]) -> None:
    """The file takes its place only once it has run, on other sizes than it was traced with, and matched `predict`."""
    method, metadata = fitted.method.name, {"classes": json.dumps(fitted.classes.tolist())}
    if fitted.thresholds is not None:
        metadata["thresholds"] = json.dumps(fitted.thresholds.tolist())
    require_choice("export suffix", suffix := path.suffix.lower(), (".onnx", ".pt2"))
    if suffix == ".onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("Exporting to ONNX needs an extra. In the checkout: pip install '.[onnx]'")
    traced, checked = np.stack([probe_image()] * 2), probe_image()[None, 5:, :83].copy()
    is_large = suffix == ".onnx" and sum(tensor.nbytes for tensor in graph.state_dict().values()) > _MOST_ONNX_BYTES
    outputs = [path, *([claim(f"{path}.data", "export", inputs)] if is_large else [])]
    with atomic_files(outputs) as (scratch, *weights), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's, about its own internals
        try:
            any_size = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
            program = torch.export.export(
                graph.cpu(), (torch.from_numpy(traced),), dynamic_shapes=(any_size,), strict=False
            )
            run = (
                _write_pt2(scratch, program, metadata)
                if suffix == ".pt2"
                else _write_onnx(scratch, program, metadata, weights)
            )
            with without_tf32():
                expected = predict(checked)
            difference = np.abs(run(checked) - expected).max()
        except Exception as error:  # each exporter has errors of its own
            if isinstance(error, OSError) or is_out_of_memory(error):
                raise
            raise UserError(
                f"Can't export {method} on this backbone as {suffix}: {first_line(error)}. Try another of either."
            ) from error
        if not difference <= _TOLERANCE:
            raise UserError(f"Exported, {method} on this backbone is off by {difference:.2g}. Try another of either.")


def _write_onnx(path: Path, program: Any, metadata: dict[str, str], weights: list[Path]) -> Runner:
    """Write the model to `path`, with its weights in the file beside it if one is given."""
    import onnxruntime
    from onnxscript import ir

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    exported: Any = torch.onnx.export(
        program, input_names=["pixels"], output_names=["probabilities", "familiarity"], dynamo=True, verbose=False
    )
    exported.model.metadata_props.update(metadata)
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the exporter's own paths
    if weights:
        ir.save(exported.model, path, external_data=weights[0].name)
    else:
        path.write_bytes(exported.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"pixels": pixels})[0]


def _write_pt2(path: Path, program: Any, metadata: dict[str, str]) -> Runner:
    # By way of memory, since torch's own writer aborts the interpreter if the disk fills.
    torch.export.save(program, buffer := io.BytesIO(), extra_files=metadata)
    path.write_bytes(buffer.getbuffer())
    return lambda pixels: program.module()(torch.from_numpy(pixels))[0].numpy(force=True)
