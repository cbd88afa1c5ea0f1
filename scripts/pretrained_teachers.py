"""DINOv2 and ResNet-50 distilled into ResNet-18, with no labels: python scripts/pretrained_teachers.py DATA OUT

DATA holds the image folders quickdraw and fruits360. Run it again to carry on.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import url_models as um
from url_models.data.domain import ImageRanges

TEACHERS, STUDENT = ["facebook/dinov2-small", "timm/resnet50.a1_in1k"], "timm/resnet18.a1_in1k"
IMAGES_PER_DOMAIN = 1500


def write_unlabelled(domains: list[um.Domain], folder: Path) -> None:
    """Evenly spaced images of the training classes, all in one folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for domain in domains:
        images = ImageRanges(domain, domain.class_numbers("train"))
        numbers, _ = images.locate(np.arange(IMAGES_PER_DOMAIN) * len(images) // IMAGES_PER_DOMAIN)
        for number, pixels in zip(numbers, domain.read(numbers), strict=True):
            Image.fromarray(pixels).save(folder / f"{domain.name}-{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--episodes", type=int, default=600)
    given = parser.parse_args()
    domains = [um.load_domain(given.data / name) for name in ("quickdraw", "fruits360")]
    write_unlabelled(domains, images := given.out / "images")
    settings = {"backbone": STUDENT, "pretrained": True, "steps": given.steps, "batch_size": 16, "augment": False}
    um.distill(images, TEACHERS, given.out / "student", **settings)
    backbones = {"Before": STUDENT, "After": given.out / "student"}
    runs = {
        name: um.evaluate(backbone, domains, "ncc", episodes=given.episodes, out=given.out / f"{name}.json")
        for name, backbone in backbones.items()
    }
    print(um.format_results(runs))


if __name__ == "__main__":
    main()
