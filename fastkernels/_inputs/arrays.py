"""NumPy arrays, and pandas frames and series, as tensors. Neither library is needed until one is given."""

from typing import Any

import torch
from torch import Tensor

Data = Any  # a tensor, a NumPy array, or a pandas frame or series


def is_array(value: Any) -> bool:
    return not isinstance(value, Tensor) and hasattr(value, "__array__")


def as_tensors(x: Data, y: Data) -> tuple[Any, Any]:
    """On the device of whichever is a tensor already. Anything else is left for the caller's check."""
    device = next((each.device for each in (x, y) if isinstance(each, Tensor)), None)
    x = as_features("x", x).to(device) if is_array(x) else x
    return x, (as_labels(y) if _holds_labels(y) else as_features("y", y)).to(device) if is_array(y) else y


def has_named_classes(value: Data) -> bool:
    """Strings, or a pandas categorical."""
    return is_array(value) and getattr(getattr(value, "dtype", None), "kind", "f") in "OUST"


def _holds_labels(value: Data) -> bool:
    return has_named_classes(value) or getattr(getattr(value, "dtype", None), "kind", "f") in "iub"


def as_features(name: str, value: Data) -> Tensor:
    import numpy as np

    if hasattr(value, "columns"):
        if text := [column for column, kind in value.dtypes.items() if kind.kind not in "fiub"]:
            raise ValueError(f"{name}: expected numbers, but the column {text[0]!r} is not; drop it, or encode it")
    elif has_named_classes(value):
        raise ValueError(f"{name}: expected numbers, but got {value.dtype}; only y may be class labels")
    _require_complete(name, value)
    array = np.asarray(value)
    if array.dtype.kind not in "fiubO":
        raise ValueError(f"{name}: expected real numbers, but got {array.dtype}")
    return torch.from_numpy(
        np.array(array, f"f{min(8, array.itemsize)}" if array.dtype.kind == "f" else "f8", order="C")
    )


def as_labels(value: Data) -> Tensor:
    import numpy as np

    _require_complete("y", value)
    array = np.asarray(value)
    if array.dtype.kind in "iub":
        return torch.from_numpy(array.astype(np.int64))
    if not has_named_classes(value):  # pandas' nullable integers
        return torch.tensor(array.tolist(), dtype=torch.int64)
    numbers: dict[Any, int] = {}
    return torch.tensor([numbers.setdefault(each, len(numbers)) for each in array.flat]).view(array.shape)


def _require_complete(name: str, value: Data) -> None:
    import numpy as np

    if hasattr(value, "isna"):
        missing = np.asarray(value.isna())
    else:
        array = np.asarray(value)
        missing = (
            (array != array) | np.ma.getmaskarray(value) | (array.dtype == object and np.equal(array, np.array(None)))
        )
    if missing.any():
        row, *rest = np.argwhere(np.atleast_1d(missing))[0]
        column = f" of the column {value.columns[rest[0]]!r}" if hasattr(value, "columns") else ""
        raise ValueError(f"{name}: row {row}{column} has a missing value; drop that row, or fill it")
