"""Small domains, and ways to read a run back."""

import numpy as np
import torch
from PIL import Image
from torch import nn

import url_models as um
from url_models.methods.parsing import as_method

SMALL = {"backbone": "conv4", "image_size": 12, "batch_size": 12, "steps": 6, "val_episodes": 3, "device": "cpu"}
LEARNED = [
    "urt",
    "cnaps",
    "simple-cnaps",
    "tri-m",
    "flute",
    "proto-maml",
    "alfa",
    "protonet-euclidean",
    "finetune-linear",
]


def train_method(method, folders, teachers, out, **options):
    """A few steps, on the teachers if it leaves the backbone frozen."""
    chosen = as_method(method, **({"steps": 2} if method in ("finetune-linear", "flute", "proto-maml") else {}))
    start = {} if chosen.trains_backbone else {"backbone": teachers if chosen.needs_teachers else teachers[0]}
    shape = {"steps": 3, "validate_every": 3, "val_episodes": 1, "max_ways": 5, "max_support": 8, "max_queries": 2}
    return um.train(folders, out, method=chosen, **SMALL | shape | start | options)


def class_images(rng, count, size=12):
    pattern = rng.uniform(40, 215, (3, 3, 3)).repeat(size // 3, 0).repeat(size // 3, 1)
    return (pattern + rng.normal(0, 45, (count, size, size, 3))).clip(0, 255).astype(np.uint8)


def write_classes(root, counts, seed=0):
    rng = np.random.default_rng(seed)
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for number, pixels in enumerate(class_images(rng, count)):
            Image.fromarray(pixels).save(root / name / f"{number:02d}.png")
    return root


def write_domain(root, seed):
    splits = {"train": 8, "val": 5, "test": 7}
    names = [f"{split}/{root.name}-{split}{number}" for split, count in splits.items() for number in range(count)]
    return write_classes(root, dict.fromkeys(names, 10), seed)


def smooth_network():
    """For comparing runs. At a ReLU's or a max-pool's kink, a last-bit difference sends two right runs apart."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 6, 3, 2), nn.Flatten())


def logged(run, tag="loss"):
    """As TensorBoard reads it."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return {event.step: event.value for event in EventAccumulator(str(run)).Reload().Scalars(tag)}


def trained_tensors(run):
    content = torch.load(run / "last.pt", weights_only=True)
    classifiers = [tensor for state in content["classifiers"].values() for tensor in state.values()]
    states = [tensor for state in content["states"].values() for tensor in state["weights"].values()]
    return [*content["network"].values(), *classifiers, *states, *content["training"]["adaptors"].values()]


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def golden_resnet18(case):
    """The golden weights and input, in float64."""
    r, state = np.random.RandomState(case["seed"]), {}
    for key, shape in sorted(case["shapes"].items()):
        if key.endswith("num_batches_tracked"):
            state[key] = torch.tensor(0)
        elif len(shape) == 4:
            state[key] = torch.tensor(r.randn(*shape) / np.sqrt(np.prod(shape[1:])))
        else:
            positive = key.endswith(("weight", "running_var"))
            state[key] = torch.tensor(r.uniform(0.5, 1.5, shape) if positive else 0.1 * r.randn(*shape))
    return state, torch.tensor(r.uniform(-1, 1, (2, 3, 84, 84)))
