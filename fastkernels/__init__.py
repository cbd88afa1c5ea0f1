"""Fused kernels for CKA and HSIC, as PyTorch autograd operations."""

from fastkernels.analysis.independence import IndependenceTest, independence_test
from fastkernels.analysis.meter import CKA
from fastkernels.analysis.models import ModelComparison, compare_models
from fastkernels.analysis.mutual_neighbours import mutual_knn
from fastkernels.analysis.same_distribution import TwoSampleTest, two_sample_test, witness
from fastkernels.analysis.selection import FeatureSelection, select_features
from fastkernels.analysis.sets import PrecisionRecall, cmmd, kid, precision_recall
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
from fastkernels.projection import ProjectionFit, copa_loss, fit_copa, fit_projection
from fastkernels.two_samples import MMDLoss, mmd

__version__ = "0.1.0"
__all__ = [
    "CKA",
    "DEFAULT_SCALES",
    "BandwidthSearch",
    "CKALoss",
    "FeatureSelection",
    "HSICLoss",
    "IndependenceTest",
    "MMDLoss",
    "ModelComparison",
    "PrecisionRecall",
    "ProjectionFit",
    "TwoSampleTest",
    "cka",
    "cka_matrix",
    "cmmd",
    "compare_models",
    "copa_loss",
    "fit_copa",
    "fit_projection",
    "hsic",
    "hsic_with_variance",
    "independence_test",
    "kid",
    "mmd",
    "mokd_loss",
    "mutual_knn",
    "precision_recall",
    "search_bandwidth",
    "select_features",
    "two_sample_test",
    "use_backend",
    "witness",
]
