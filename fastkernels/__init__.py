"""Fused kernels for CKA and HSIC, as PyTorch autograd operations."""

from fastkernels.analysis.independence import IndependenceTest, independence_test
from fastkernels.analysis.meter import CKA
from fastkernels.analysis.models import ModelComparison, compare_models
from fastkernels.analysis.same_distribution import TwoSampleTest, two_sample_test
from fastkernels.analysis.similarity import cka_matrix
from fastkernels.backend import use_backend
from fastkernels.functional import (
    DEFAULT_SCALES,
    BandwidthSearch,
    cka,
    hsic,
    hsic_with_variance,
    mokd_loss,
    search_bandwidth,
)
from fastkernels.loss import CKALoss, HSICLoss
from fastkernels.projection import ProjectionFit, fit_copa, fit_projection
from fastkernels.two_samples import MMDLoss, mmd

__version__ = "0.1.0"
__all__ = [
    "CKA",
    "DEFAULT_SCALES",
    "BandwidthSearch",
    "CKALoss",
    "HSICLoss",
    "IndependenceTest",
    "MMDLoss",
    "ModelComparison",
    "ProjectionFit",
    "TwoSampleTest",
    "cka",
    "cka_matrix",
    "compare_models",
    "fit_copa",
    "fit_projection",
    "hsic",
    "hsic_with_variance",
    "independence_test",
    "mmd",
    "mokd_loss",
    "search_bandwidth",
    "two_sample_test",
    "use_backend",
]
