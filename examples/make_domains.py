"""Writes data/alpha and data/beta, the two small domains of drawn characters that the manual's examples use."""

from pathlib import Path

from PIL import Image

from url_models.data.synthetic import made_domains

for name, domain in zip(("alpha", "beta"), made_domains(), strict=False):
    for number, image_class in enumerate(domain.classes):
        folder = Path("data", name, image_class.split, f"{name}{number}")
        folder.mkdir(parents=True, exist_ok=True)
        for place, pixels in enumerate(domain.read(range(*domain.starts[number : number + 2]))):
            Image.fromarray(pixels).save(folder / f"{place}.png")
