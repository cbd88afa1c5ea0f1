"""Fused kernels for CKA and HSIC, as PyTorch autograd operations."""

from fastkernels.backend import use_backend
from fastkernels.compare.meter import CKA
from fastkernels.compare.models import ModelComparison, compare_models
from fastkernels.compare.mutual_neighbours import mutual_knn
from fastkernels.compare.similarity import cka_matrix
from fastkernels.functional import (
    DEFAULT_SCALES,
    BandwidthSearch,
    cka,
    hsic,
    hsic_with_variance,
    mmd,
    mokd_loss,
    search_bandwidth,
)
from fastkernels.losses import CKALoss, HSICLoss, MMDLoss
from fastkernels.projection import ProjectionFit, copa_loss, fit_copa, fit_projection
from fastkernels.stats.independence import IndependenceTest, independence_test
from fastkernels.stats.selection import FeatureSelection, select_features
from fastkernels.stats.sets import PrecisionRecall, cmmd, kid, precision_recall
from fastkernels.stats.two_samples import TwoSampleTest, two_sample_test, witness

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
