"""Crops of the examples, which show `auto` how a class varies even where it has one image.

There are no flips: they added little, and would make classes alike that differ only in which way they face.
"""

from url_models.data.domain import Pixels

CROPS, _KEPT = 2, 0.75  # of each side
MOST_CROPPED = 128  # examples. Crops treble the embedding, and gain least where there are many


def crops_of(pixels: Pixels) -> list[Pixels]:
    """Return the top left and the bottom right."""
    height, width = (max(1, round(side * _KEPT)) for side in pixels.shape[:2])
    return [pixels[:height, :width], pixels[-height:, -width:]]
