"""The size of a domain's images, and of what each backbone makes of them."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from url_models.backbones.backbone import Backbone
from url_models.data.domain import Domain, Pixels
from url_models.errors import UserError

SAMPLE = 9  # images whose sizes stand for their domain's


def require_detail(domains: Sequence[Domain], backbones: Sequence[Backbone]) -> None:
    """Refuse a store that shrank its images below a backbone's input."""
    for domain, backbone in product(domains, backbones):
        if (side := domain.shrunk_to) and (size := _input_size(backbone, np.zeros((side, side, 3), np.uint8))) > side:
            raise UserError(
                f"{domain.name}'s store shrank its images to {side} pixels, and the backbone takes {size}. "
                f"Enlarging them loses accuracy. Prepare it again with --image-size {size} --resize antialias, or give "
                f"--image-size {side}, or --enlarge to go on as it is."
            )


def size_entries(domain: Domain, numbers: np.ndarray, backbones: Sequence[Backbone]) -> dict[str, Any]:
    """Return what results record: the median height and width of a few of these images, and each input's side."""
    shapes = []
    for image in domain.read(np.unique(numbers[np.linspace(0, len(numbers) - 1, SAMPLE).astype(int)])):
        shapes.append(image.shape[:2])
    return {
        "source_size": np.median(shapes, 0).astype(int).tolist(),
        "shrunk_to": domain.shrunk_to,
        "input_sizes": [_input_size(backbone, image) for backbone in backbones],
    }


def _input_size(backbone: Backbone, image: Pixels) -> int:
    """For input that is a list of patches, as SigLIP 2's, this is the side of a square with as many pixels."""
    batch = backbone.preprocess([image])
    return max(batch.shape[2:]) if batch.ndim == 4 else round((batch.numel() / 3) ** 0.5)
