"""The training loop that `train` and `distill` share."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from url_models.devices import rank, world_size
from url_models.errors import UserError, some_of
from url_models.progress import note, progress
from url_models.training.batches import Steps
from url_models.training.data_check import DataCheck
from url_models.training.events import EventLog
from url_models.training.learner import Learner
from url_models.training.optimisation import Optimisation
from url_models.training.run_folder import RunFolder
from url_models.training.url_loss import TERMS
from url_models.training.validation import Validation, is_better, mean_of


def run(
    learner: Learner, data: DataCheck, validation: Validation, folder: RunFolder, checkpoint_every: int, log_every: int
) -> None:
    """Train from the folder's last checkpoint, and leave the best weights in the learner."""
    training = _Training(learner, data, validation, folder)
    if (done := training.resume()) < learner.settings.steps:
        training.take_steps(data.steps, done, checkpoint_every, log_every)
    if world_size() > 1:
        dist.barrier()
    learner.load(folder.read_best(), folder.path)


class _Training:
    def __init__(self, learner: Learner, data: DataCheck, validation: Validation, folder: RunFolder) -> None:
        self.data = data
        self.learner, self.validation, self.folder, self.settings = learner, validation, folder, learner.settings
        self.optimisation = Optimisation(learner.train())
        self.best = -math.inf  # the mean accuracy with the weights of best.pt
        self.kept: dict[str, float] = {}  # and each domain's

    def resume(self) -> int:
        """Load the last checkpoint, if there is one. Returns the steps that are done."""
        if not (content := self.folder.resume()):
            return 0
        done: int = content["step"]
        self.data.require_same(content["training"].get("checksums", {}), done, self.folder.path)
        if done < self.settings.steps and list(content["network"]) != list(self.learner.backbone.network.state_dict()):
            raise UserError(  # an optimiser's state goes by position
                f"The network's weights have other names or another order than in {self.folder.last}. Resume it with "
                "the versions of timm and transformers that began it, or start a new run with it as --backbone."
            )
        self.learner.load(content, self.folder.path)
        self.optimisation.restore(content["training"])
        self.best, self.kept = content["training"]["best"], content["training"].get("kept", {})
        note(
            f"{self.folder.path} is finished already."
            if done == self.settings.steps
            else f"Resuming after step {done}."
        )
        return done

    def take_steps(self, batches: Steps, done: int, checkpoint_every: int, log_every: int) -> None:
        settings, folder = self.settings, self.folder
        log = EventLog(folder.path, done + 1) if rank() == 0 else None
        pending: list[Tensor] = []  # loss terms that are still on the device
        self.validation.read_images()
        steps = _saving_if_unreadable(batches.from_step(done), done, self.save_last, folder)
        bar = progress(steps, f"training {folder.path.name}", initial=done, total=settings.steps)
        for step, batch in enumerate(bar, done + 1):
            pending.append(self.optimisation.step(batch, step - 1))
            validating = step % settings.validate_every == 0 or step == settings.steps
            saving = validating or step % checkpoint_every == 0
            if not saving and step % log_every:
                continue
            scalars = _loss_scalars(pending, step, settings.trained_domains, folder)
            scalars["lr"] = self.optimisation.rate(step - 1)
            bar.set_postfix(loss=f"{scalars['loss']:.3f}", refresh=False)
            pending.clear()
            if validating:  # before last.pt, so that a run killed between the two repeats this
                scalars |= self.validate(step)
            if log:
                log.write(step, scalars)
            if saving:
                self.save_last(step)

    def validate(self, step: int) -> dict[str, float]:
        """Write best.pt if these weights are better. Returns the accuracies, for the log."""
        _require_finite_weights(self.learner, step, self.folder)
        accuracies = self.validation(self.learner)
        if math.isnan(mean := mean_of(accuracies)):
            raise _diverged(f"The features of validation images are not finite after step {step}", self.folder)
        if is_better(self.settings.keep, accuracies, self.best, self.kept):
            self.best, self.kept = mean, accuracies
            self.folder.save(self.folder.best, self.learner.checkpoint(), step=step, validation=accuracies)
        if not accuracies:
            return {}
        note(f"Step {step}: validation accuracy {mean:.1f}%")
        return {"validation": mean, **{f"validation/{name}": accuracy for name, accuracy in accuracies.items()}}

    def save_last(self, step: int) -> None:
        _require_finite_weights(self.learner, step, self.folder)
        training = {**self.optimisation.state(), "best": self.best, "kept": self.kept, "checksums": self.data.checksums}
        self.folder.save(self.folder.last, self.learner.checkpoint(), step=step, training=training)


def _saving_if_unreadable(
    batches: Iterator[Any], done: int, save: Callable[[int], None], folder: RunFolder
) -> Iterator[Any]:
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


def _require_finite_weights(learner: Learner, step: int, folder: RunFolder) -> None:
    if not all(tensor.isfinite().all() for tensor in learner.state_dict().values()):
        raise _diverged(f"The weights are not finite after step {step} on {some_of(learner.settings.domains)}", folder)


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
