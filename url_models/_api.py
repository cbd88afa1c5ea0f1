"""The public names, which the package imports when the first of them is used."""

from url_models.backbones.backbone import Backbone
from url_models.backbones.loading import load_backbone
from url_models.backbones.networks import build_network
from url_models.classifier.classifier import load_classifier, write_predictions
from url_models.classifier.head import Head, fit_head
from url_models.classifier.images import FewShotClassifier
from url_models.classifier.review.page import Review
from url_models.classifier.texts import TextClassifier
from url_models.data.domain import Domain, ImageClass
from url_models.data.episodes import Episode, sample_episodes
from url_models.data.loading import load_domain
from url_models.data.prepare import prepare
from url_models.errors import UserError
from url_models.evaluation.diagnostics import Diagnostics, diagnose
from url_models.evaluation.evaluate import evaluate
from url_models.evaluation.report import report
from url_models.evaluation.retrieval import retrieve
from url_models.evaluation.tables import format_results
from url_models.methods.base import Method
from url_models.methods.scorers import Centroids
from url_models.methods.task import Lesson, Scorer, Task
from url_models.storage.old_pickles import load_old_pickle
from url_models.training.runs import distill, train
from url_models.training.url_loss import URLLoss

__all__ = [
    "Backbone",
    "Centroids",
    "Diagnostics",
    "Domain",
    "Episode",
    "FewShotClassifier",
    "Head",
    "ImageClass",
    "Lesson",
    "Method",
    "Review",
    "Scorer",
    "Task",
    "TextClassifier",
    "URLLoss",
    "UserError",
    "build_network",
    "diagnose",
    "distill",
    "evaluate",
    "fit_head",
    "format_results",
    "load_backbone",
    "load_classifier",
    "load_domain",
    "load_old_pickle",
    "prepare",
    "report",
    "retrieve",
    "sample_episodes",
    "train",
    "write_predictions",
]
