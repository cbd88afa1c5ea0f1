"""`lora`: low-rank adapters on every linear layer, trained on views of the support set, and then `whitened`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.backbones.checks import no_gradient, usable_rows
from url_models.devices import in_bfloat16, is_bfloat16_fast
from url_models.errors import UserError
from url_models.limits import require_within
from url_models.methods.auto import Whitening
from url_models.methods.base import Method
from url_models.methods.fitting import diverged
from url_models.methods.task import Scorer, Task, widened
from url_models.methods.tuned import low_rank
from url_models.methods.tuned.descent import InPieces, descend
from url_models.methods.tuned.distortions import Distortions
from url_models.methods.tuned.tuning import features_of

_TEMPERATURE, _WARM_UP_STEPS, _MOST_RANK = 10.0, 3, 1024


class Lora(Method):
    name = "lora"
    needs_images = True
    rank: int = 8
    lr: float = 3e-4
    steps: int = 30
    amp: bool = True  # train in bfloat16, on a device where that is faster

    def require_suitable(self, backbones: Sequence[Backbone]) -> None:
        super().require_suitable(backbones)
        self.require_layers(backbones[0])

    def require_layers(self, network: nn.Module) -> None:
        require_within("The rank of lora", self.rank, 1, _MOST_RANK)
        if not low_rank.linear_weights(network):
            raise UserError("lora adapts linear layers, and this backbone has none. Use tsa, finetune or auto instead.")

    def tune(self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int) -> tuple[Backbone, Scorer]:
        self.adapt(backbone.float(), Task(images, labels, classes), Distortions(backbone.preprocess, images))
        return backbone, self.head(Task(features_of(backbone, images), labels, classes))

    def head(self, tuned: Task) -> Scorer:
        if not usable_rows(tuned.features).all():
            raise diverged(self)
        return Whitening().fit(tuned)

    def adapt(self, network: nn.Module, support: Task, new_views: Callable[[], Tensor]) -> None:
        """Train adapters for a frozen network, and merge them into it. The rows of `support` are its input."""
        inputs, labels, classes = support[:3]
        adapted = low_rank.LowRank(network, self.rank, inputs[:1])
        is_half = self.amp and is_bfloat16_fast(inputs.device) and adapted.trained()[0].dtype == torch.float32

        def embed(batch: Tensor) -> Tensor:
            with in_bfloat16(inputs.device, is_half):
                features = adapted(batch)
            if not features.requires_grad:
                raise no_gradient(self.name)
            return functional.normalize(widened(features))

        features, before = InPieces(embed, inputs), functional.normalize(features_of(network, inputs))

        def loss() -> Tensor:
            nonlocal before
            task = Task(features(new_views()), labels, classes)
            logits, before = _TEMPERATURE * _cosines(task, before), task.features.detach()
            return functional.cross_entropy(logits, labels)

        descend(loss, torch.optim.Adam(adapted.trained(), self.lr), self.steps, self._rate)
        low_rank.merge(network, adapted.adapters())

    def _rate(self, step: int) -> float:
        """Warm up, hold, and fall to zero over the second half."""
        return self.lr * min((step + 1) / _WARM_UP_STEPS, 1, 2 * (1 - step / self.steps))


def _cosines(task: Task, before: Tensor) -> Tensor:
    """Return (n, classes) cosines of unit rows to the centroids.

    In a row's own centroid, its feature from the step `before` stands in for it. So a class of one example still has
    two views to bring together.
    """
    rows, membership = task.features, task.membership()
    sums = membership @ rows
    own = functional.normalize(membership.T @ sums - rows + before)
    return (rows @ functional.normalize(sums).T).where(membership.T == 0, (rows * own).sum(1, keepdim=True))
