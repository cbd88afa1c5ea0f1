"""The table of tuned backbones in docs/accuracy.md: python scripts/tuning.py DATA OUT

DATA holds the folders omniglot and quickdraw. No setting was chosen on their test classes, which this uses.
"""

import argparse
from pathlib import Path

import url_models as um

EPISODES = {1: 8, 5: 6}  # by shots


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    for shots, episodes in EPISODES.items():
        results = um.evaluate(
            um.load_backbone("facebook/dinov2-small", image_size=126),
            [arguments.data / name for name in ("quickdraw", "omniglot")],
            "whitened,auto,lora",
            episodes=episodes,
            ways=10,
            shots=shots,
            out=arguments.out / f"{shots}-shot.json",
        )
        print(um.format_results(results), flush=True)


if __name__ == "__main__":
    main()
