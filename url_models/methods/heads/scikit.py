"""What the heads that scikit-learn fits have in common."""

import warnings
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from url_models.methods.task import Task


def arrays_of(task: Task) -> tuple[np.ndarray, np.ndarray]:
    return task.features.double().numpy(force=True), task.labels.numpy(force=True)


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def quietly_fit(model: Any, x: np.ndarray, labels: np.ndarray) -> Any:
    # On problems this small, NumPy's and SciPy's threads only fight for the cores.
    with warnings.catch_warnings(), _thread_pools().limit(limits=1):
        warnings.simplefilter("ignore", UserWarning)  # few examples of many classes are taken for a regression
        return model.fit(x, labels)


def votes(margins: Tensor) -> Tensor:
    """A class's wins over the others, in the last dimension. Its total margin breaks ties, as in scikit-learn."""
    total = margins.sum(-1)
    return (margins > 0).sum(-1) + total / (3 * (total.abs() + 1))
