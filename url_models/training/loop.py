"""The training loop that `train` and `distill` share."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from url_models.backbones.checkpoints import from_checkpoint
from url_models.devices import rank, world_size
from url_models.errors import UserError, some_of
from url_models.progress import note, progress
from url_models.training.batches import Batch, Batches
from url_models.training.events import EventLog
from url_models.training.run_folder import RunFolder
from url_models.training.student import Student
from url_models.training.url_loss import TERMS
from url_models.training.validation import Validation


class Optimisation:
    """SGD on the network and classifiers, and Adam on the adaptors, under one cosine schedule with restarts."""

    def __init__(self, student: Student) -> None:
        self.student, settings, device = student, student.settings, student.backbone.device
        self.model: nn.Module = student
        if world_size() > 1:
            self.model = nn.parallel.DistributedDataParallel(student, [device] if device.type == "cuda" else None)
        weights = [*student.backbone.parameters(), *student.classifiers.parameters()]
        sgd = torch.optim.SGD(weights, settings.lr, settings.momentum, weight_decay=settings.weight_decay, foreach=True)
        self.rates: dict[torch.optim.Optimizer, float] = {sgd: settings.lr}
        if student.url:
            adam = torch.optim.Adam(student.url.parameters(), weight_decay=settings.adaptor_weight_decay, foreach=True)
            self.rates[adam] = settings.adaptor_lr

    def schedule(self, step: int) -> float:
        period = self.student.settings.restart
        return (1 + math.cos(math.pi * (step % period) / period)) / 2

    def step(self, batch: Batch, step: int) -> Tensor:
        """The loss terms, still on the device."""
        seed = int(np.random.SeedSequence((self.student.settings.seed, step, rank())).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)  # for dropout in a caller's network
        if batch.images.is_cuda:
            torch.cuda.default_generators[batch.images.get_device()].manual_seed(seed)
        terms: Tensor = self.model(batch, step)
        terms.sum().backward()
        for optimiser, rate in self.rates.items():
            optimiser.param_groups[0]["lr"] = rate * self.schedule(step)
            optimiser.step()
            optimiser.zero_grad()
        return terms.detach()

    def state(self) -> dict[str, Any]:
        adaptors = self.student.url.state_dict() if self.student.url else {}
        return {"optimisers": [optimiser.state_dict() for optimiser in self.rates], "adaptors": adaptors}

    def restore(self, state: dict[str, Any]) -> None:
        for optimiser, saved in zip(self.rates, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        if self.student.url:
            self.student.url.load_state_dict(state["adaptors"])


def run(
    student: Student, batches: Batches, validation: Validation, folder: RunFolder, checkpoint_every: int, log_every: int
) -> None:
    """Train from the folder's last checkpoint, and leave the best weights in the student."""
    settings, backbone = student.settings, student.backbone
    optimisation, done, best = Optimisation(student.train()), 0, -math.inf
    if content := folder.resume():
        _load_weights(student, content, folder)
        optimisation.restore(content["training"])
        done, best = content["step"], content["training"]["best"]
        note(f"{folder.path} is finished already." if done == settings.steps else f"Resuming after step {done}.")

    def save_last(step: int) -> None:
        _require_finite_weights(student, step, folder)
        folder.save(folder.last, backbone, step=step, training={**optimisation.state(), "best": best})

    if done < settings.steps:
        log = EventLog(folder.path, done + 1) if rank() == 0 else None
        pending: list[Tensor] = []
        validation.read_images()
        steps = _saving_if_unreadable(batches.from_step(done), done, save_last, folder)
        bar = progress(steps, f"training {folder.path.name}", initial=done, total=settings.steps)
        for step, batch in enumerate(bar, done + 1):
            pending.append(optimisation.step(batch, step - 1))
            validating = step % settings.validate_every == 0 or step == settings.steps
            saving = validating or step % checkpoint_every == 0
            if not saving and step % log_every:
                continue
            scalars = _loss_scalars(pending, step, list(settings.domains), folder)
            scalars["lr"] = settings.lr * optimisation.schedule(step - 1)
            bar.set_postfix(loss=f"{scalars['loss']:.3f}", refresh=False)
            pending.clear()
            if validating:
                _require_finite_weights(student, step, folder)
                accuracies = validation(backbone)
                if math.isnan(mean := float(np.mean(list(accuracies.values()) or [0]))):
                    raise _diverged(f"The features of validation images are not finite after step {step}", folder)
                if accuracies:
                    scalars |= {"validation": mean, **{f"validation/{name}": each for name, each in accuracies.items()}}
                    note(f"Step {step}: validation accuracy {mean:.1f}%")
                if mean >= best:  # before last.pt, so that a run killed between the two repeats this
                    best = mean
                    folder.save(folder.best, backbone, step=step, validation=accuracies)
            if log:
                log.write(step, scalars)
            if saving:
                save_last(step)
    if world_size() > 1:
        dist.barrier()
    _load_weights(student, folder.read_best(), folder)


def _saving_if_unreadable(
    batches: Iterator[Batch], done: int, save: Callable[[int], None], folder: RunFolder
) -> Iterator[Batch]:
    """Data too large to read beforehand shows a bad image only in its turn. The steps up to there are kept."""
    step = done
    try:
        for batch in batches:
            yield batch
            step += 1
    except (UserError, OSError) as error:
        if step == done or rank() > 0:
            raise
        save(step)
        raise UserError(
            f"{getattr(error, 'fault', error)} {folder.last} has the {step} steps so far. To resume from there, put a "
            "readable file in that one's place. Removing it would change the data, and need a new run."
        ) from error


def _require_finite_weights(student: Student, step: int, folder: RunFolder) -> None:
    if not all(each.isfinite().all() for each in student.state_dict().values()):
        raise _diverged(f"The weights are not finite after step {step} on {some_of(student.settings.domains)}", folder)


def _load_weights(student: Student, content: dict[str, Any], folder: RunFolder) -> None:
    loaded = from_checkpoint(content, folder.path, student.backbone.network)
    for name, classifier in student.backbone.classifiers.items():
        classifier.load_state_dict(loaded.classifiers[name].state_dict())
    student.train()


def _loss_scalars(pending: list[Tensor], step: int, domains: list[str], folder: RunFolder) -> dict[str, float]:
    """Means over the steps since the last call, which is the only wait for the device."""
    stacked = torch.stack(pending) / world_size()
    if world_size() > 1:
        dist.all_reduce(stacked)
    terms = stacked.numpy(force=True)  # (steps, domains, terms)
    broken = ~np.isfinite(terms).all(2)
    if broken.any():
        first = int(broken.any(1).argmax())
        names = some_of(np.array(domains)[broken[first]], 10)
        raise _diverged(f"The loss turned NaN or infinite at step {step - len(terms) + first + 1} on {names}", folder)
    means = terms.mean(0)
    named = {f"{TERMS[term]}/{domains[domain]}": float(value) for (domain, term), value in np.ndenumerate(means)}
    return {"loss": float(means.sum()), **named}


def _diverged(cause: str, folder: RunFolder) -> UserError:
    kept = f"The last good checkpoint is {folder.last}" if folder.last.exists() else "No checkpoint was written yet"
    return UserError(f"{cause}. {kept}. Try a lower --lr, with another --out.")
