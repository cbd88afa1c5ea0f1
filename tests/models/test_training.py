import errno
import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import fastkernels as fk
import url_models as um
from tests.cuda.stand_in import READS
from tests.helpers import assert_close
from tests.models.helpers import SMALL, logged, smooth_network, trained_tensors
from url_models.training.choices import Choices
from url_models.training.optimisation import Optimisation
from url_models.training.validation import Validation


@pytest.mark.parametrize("options", [{}, {"method": "protonet"}, {"classifier": "cosine"}], ids=str)
def test_training_learns(folders, tmp_path, options, device):
    backbone = um.train(folders, tmp_path, **{**SMALL, "steps": 40, "device": device}, **options, log_every=5)
    losses = logged(tmp_path)
    assert losses[40] < 0.6 * losses[5]
    assert list(backbone.trained_on) == ["alpha", "beta"]
    best = torch.load(tmp_path / "best.pt", weights_only=True)
    assert sum(best["validation"].values()) / 2 == pytest.approx(max(logged(tmp_path, "validation").values()))
    assert all(
        torch.equal(tensor.cpu(), best["network"][key].cpu()) for key, tensor in backbone.network.state_dict().items()
    )


def test_native_and_reference_give_one_loss_curve(folders, teachers, tmp_path):
    for backend in ("native", "reference"):
        with fk.use_backend(backend):
            options = {**SMALL, "steps": 10, "backbone": smooth_network()}
            um.distill(folders, teachers, tmp_path / backend, **options, log_every=1)
    for tag in ("loss", "feature/alpha"):
        curves = [list(logged(tmp_path / backend, tag).values()) for backend in ("native", "reference")]
        assert len(curves[0]) == 10 and curves[0] == pytest.approx(curves[1], rel=1e-4)


@pytest.mark.parametrize("loss", ["cka", "kl", "l2", "cosine+kl"])
def test_each_loss_has_its_terms(folders, teachers, tmp_path, loss):
    um.distill(folders, teachers, tmp_path, **{**SMALL, "steps": 2, "image_size": 9}, loss=loss, amp=loss == "cka")
    assert (logged(tmp_path, "kl/beta")[1] > 0) == ("kl" in loss)
    assert (logged(tmp_path, "feature/beta")[1] > 0) == (loss != "kl")


def own_network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.Dropout(0.3), nn.Flatten())


@pytest.mark.parametrize("failing_write", [1, 2, 4, 5])
def test_a_full_disk_then_resuming_gives_the_same_bits(folders, teachers, tmp_path, monkeypatch, failing_write):
    def run(name):
        options = {**SMALL, "backbone": own_network(), "steps": 9, "restart": 4, "anneal": 1.5}
        return um.distill(folders, teachers, tmp_path / name, **options, checkpoint_every=3, log_every=1)

    expected, writes, write_bytes = run("whole"), [], Path.write_bytes

    def full_disk(path, content):
        writes.append(path)
        if len(writes) == failing_write:
            write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(OSError, match=r"No space.*\.pt"):
        run("cut")
    resumed = run("cut")
    assert all(map(torch.equal, trained_tensors(tmp_path / "whole"), trained_tensors(tmp_path / "cut")))
    assert all(map(torch.equal, expected.state_dict().values(), resumed.state_dict().values()))
    assert logged(tmp_path / "cut") == logged(tmp_path / "whole")
    loaded = um.load_backbone(tmp_path / "cut", network=own_network())
    assert_close(loaded(batch := torch.randn(2, 3, 12, 12)), expected(batch), 1e-5)


@pytest.mark.parametrize(("keep", "step"), [("best", 1), ("majority", 2), ("last", 4)])
def test_a_resumed_run_remembers_its_best(folders, tmp_path, monkeypatch, keep, step):
    script = iter([(50.0, 50.0), (51.0, 10.0), None, (40.0, 5.0), (30.0, 4.0)])

    def validate(*_):
        if not (accuracies := next(script)):
            raise KeyboardInterrupt
        return dict(zip(("alpha", "beta"), accuracies, strict=True))

    monkeypatch.setattr(Validation, "__call__", validate)
    options = SMALL | {"steps": 4, "validate_every": 1, "keep": keep}
    with pytest.raises(KeyboardInterrupt):
        um.train(folders, tmp_path, **options)
    um.train(folders, tmp_path, **options)
    assert torch.load(tmp_path / "best.pt", weights_only=True)["step"] == step


def test_changed_settings_are_refused_by_name(folders, teachers):
    run, settings = teachers[0].parent, {**SMALL, "steps": 30}
    before = (run / "settings.json").read_bytes()
    with pytest.raises(um.UserError, match=r"lr was 0.1 and is now 0.2; domains.alpha.batch_size was 12 and is now 8"):
        um.train(folders[0], run, **{**settings, "lr": 0.2, "batch_size": 8})
    with pytest.raises(um.UserError, match=r"domains\.alpha\.data was"):
        um.train(f"alpha={folders[1]}", run, **settings)
    assert (run / "settings.json").read_bytes() == before and json.loads(before)["steps"] == 30


def test_nan_stops_the_run_and_keeps_the_checkpoint(folders, teachers, tmp_path):
    calls = []

    def poisoned(student, teacher):
        calls.append(None)
        return (student - teacher).square().mean() * (float("nan") if len(calls) == 10 else 1)

    with pytest.raises(um.UserError, match=r"at step 5 on beta\. The last good checkpoint"):
        um.distill(folders, teachers, tmp_path, **{**SMALL, "steps": 12}, feature_loss=poisoned)
    assert all(tensor.isfinite().all() for tensor in trained_tensors(tmp_path))
    assert torch.load(tmp_path / "last.pt", weights_only=True)["step"] == 3


class Reads(TorchFunctionMode):
    """Notes each call that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        # Adam's count of its steps lives on the host.
        if function.__name__ in READS and not sys._getframe(1).f_globals["__name__"].startswith("torch.optim"):
            self.names.append(function.__name__)
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("planted", [None, "tolist", "cpu", "numpy", "item"])
def test_a_step_never_reads_the_device(folders, teachers, tmp_path, monkeypatch, planted):
    step, terms, reads = Optimisation.step, um.URLLoss._terms, Reads()

    def watched(*arguments):
        with reads:
            return step(*arguments)

    def reading(*arguments, **options):
        getattr((found := terms(*arguments, **options)).detach().sum(), planted)()
        return found

    monkeypatch.setattr(Optimisation, "step", watched)
    if planted:
        monkeypatch.setattr(um.URLLoss, "_terms", reading)
    um.distill(folders, teachers, tmp_path, **{**SMALL, "steps": 1, "validate": False})
    assert reads.names == [planted] * bool(planted)


def test_wrong_teachers_are_refused_before_any_work(folders, teachers, tmp_path):
    for data, given, message in [
        (folders, teachers[::-1], "trained on beta, not on alpha"),
        (folders, teachers[:1], "1 teacher.* for alpha, beta"),
        (f"alpha={folders[1]}", teachers[0], "other training classes than alpha"),
    ]:
        with pytest.raises(um.UserError, match=message):
            um.distill(data, given, tmp_path / "run", **SMALL)
    with pytest.raises(um.UserError, match="no classifier for the KL term"):
        um.distill(folders[0], nn.Flatten(), tmp_path / "run", loss="kl", **SMALL)
    assert not (tmp_path / "run").exists()
    assert list(um.distill(f"renamed={folders[0]}", teachers[0], tmp_path / "run", **SMALL).trained_on) == ["renamed"]


def test_the_papers_preset():
    teacher = Choices(["quickdraw"], False, "paper", None, {}).resolve()
    assert (teacher.lr, teacher.steps, teacher.restart, teacher.resize) == (0.01, 480_000, 48_000, "paper")
    student = Choices(["ilsvrc_2012", "fungi"], True, "paper", None, {"steps": 5}).resolve()
    assert (student.lr, student.steps, student.adaptor_lr, student.val_episodes) == (0.03, 5, 0.1, 300)
    assert [tuple(vars(domain).values())[:4] for domain in student.domains.values()] == [(448, 4, 4, 5), (64, 1, 1, 2)]
    with pytest.raises(um.UserError, match="'mnist'"):
        Choices(["mnist"], False, "paper", None, {}).resolve()


def test_toml_settings(tmp_path):
    def read(text, **given):
        (tmp_path / "run.toml").write_bytes(text.encode())
        return Choices(["a", "b"], True, None, tmp_path / "run.toml", given).resolve()

    settings = read("\ufefflr = 0.2\r\nsteps = 7\r\nbatch_size = 9\r\n[domains.b]\r\nbatch_size = 4\r\n", steps=3)
    assert (settings.lr, settings.steps, [domain.batch_size for domain in settings.domains.values()]) == (
        0.2,
        3,
        [9, 4],
    )
    for text, message in [
        ("step = 1", "'step'. Did you mean 'steps'"),
        ("[domains.a]\nlr = 1", "domains.a option 'lr'"),
        ("[domains.c]", "'c'"),
        ("steps = true", "whole number"),
        ("lr = ", "not valid TOML"),
    ]:
        with pytest.raises(um.UserError, match=message):
            read(text)
