"""`protonet-euclidean`: prototypical networks (Snell et al. 2017), as Meta-Dataset runs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from url_models.backbones.backbone import Backbone
from url_models.methods.base import EvaluationSetting
from url_models.methods.meta import meta_dataset
from url_models.methods.meta.norms import follow_moments, observe, with_norms
from url_models.methods.task import Scorer, Task, widened
from url_models.presets import IMAGENET


@dataclass
class Prototypes(Scorer, kind="prototypes"):
    means: Tensor

    def __call__(self, query: Tensor) -> Tensor:
        """Return −‖q − p‖², with the origin moved among the means, so that nothing large cancels."""
        query, means = query - self.means.mean(0), self.means - self.means.mean(0)
        return 2 * query @ means.T - means.square().sum(1) - query.square().sum(1, keepdim=True)


class ProtonetEuclidean(meta_dataset.MetaDatasetLearner):
    name = "protonet-euclidean"
    # An episode has one domain, so running moments, which mix them all, are not what the network learned with.
    training: ClassVar = {**meta_dataset.SMALL_DATA, "options": {"moments": "support"}}
    moments: Literal["running", "support"] = "running"  # what batch norm uses

    @property
    def needs_images(self) -> bool:  # type: ignore[override]
        return self.moments == "support"

    def fit(self, task: Task) -> Prototypes:
        return Prototypes(task.means())

    def tune(self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int) -> tuple[Backbone, Prototypes]:
        tuned = with_norms(backbone)
        features = widened(observe(tuned, images))
        follow_moments(backbone, tuned)
        return tuned, self.fit(Task(features, labels, classes))

    def paper_options(self, setting: EvaluationSetting) -> dict[str, Any]:
        return {"moments": "support"}

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        rates = (1.21e-3, 0.915, 500, 8.86e-5) if list(domains) == [IMAGENET] else (1.82e-3, 0.548, 100, 7.45e-3)
        return meta_dataset.paper_training(domains, *rates)
