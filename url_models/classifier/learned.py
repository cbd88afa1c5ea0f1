"""Everything that `FewShotClassifier.fit` finds."""

from dataclasses import dataclass

from torch import Tensor

from url_models.backbones.backbone import Backbone
from url_models.backbones.stages import Viewing
from url_models.classifier.examples import Examples
from url_models.classifier.fitted import Fitted
from url_models.errors import UserError


@dataclass
class Learned:
    viewers: list[Viewing]  # the backbones, framed, with the views that the method uses
    tuned: Backbone | None  # if the method adapted a copy of the backbone
    fitted: Fitted
    examples: Examples | None = None  # the support set. Files of formats 1 to 3 have none
    labels: Tensor | None = None  # its places in `fitted.classes`
    pile: Tensor | None = None  # the unlabelled rows

    def predicting(self) -> list[Viewing]:
        """The backbones whose features the scorer takes."""
        return [Viewing(self.tuned)] if self.tuned else self.viewers

    def support(self, purpose: str) -> tuple[Examples, Tensor]:
        if self.examples is None or self.labels is None:
            raise UserError(f"This classifier was saved without its support set, so it can't {purpose}. Fit it again.")
        return self.examples, self.labels
