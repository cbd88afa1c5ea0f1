"""Methods that `train` teaches: they learn, resume, are stored, and refuse what they can't use."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import url_models as um
from tests.helpers import assert_close
from tests.models.helpers import LEARNED, SMALL, logged, train_method, trained_tensors
from url_models.data.episodes import Caps, EpisodeSampler
from url_models.methods.parsing import as_method
from url_models.methods.registry import METHODS, TRAINABLE
from url_models.training.choices import Choices
from url_models.training.optimisation import Optimisation, schedule
from url_models.training.settings import Settings
from url_models.training.validation import is_better

VARIANTS = ["cnaps:generator=autoregressive:norm=task", "alfa:second_order=true"]


def test_these_are_all_of_them():
    assert set(LEARNED) == set(TRAINABLE) - {"classification", "protonet"}


@pytest.mark.slow
@pytest.mark.parametrize("method", [*LEARNED, *VARIANTS])
def test_a_short_training_lowers_the_loss(folders, teachers, tmp_path, method):
    train_method(method, folders, teachers, tmp_path, steps=80, log_every=20, validate_every=80, tasks=0)
    first, *_, last = logged(tmp_path).values()
    assert last < 0.97 * first


@pytest.mark.parametrize("method", [*LEARNED, *(pytest.param(variant, marks=pytest.mark.slow) for variant in VARIANTS)])
def test_a_killed_run_resumes_to_the_same_weights(folders, teachers, learned, tmp_path, monkeypatch, capsys, method):
    step = Optimisation.step

    def killed(self, batch, number):
        if number == 2:
            raise KeyboardInterrupt
        return step(self, batch, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Optimisation, "step", killed)
        train_method(method, folders, teachers, tmp_path, checkpoint_every=1)
    interrupted = trained_tensors(tmp_path)
    train_method(method, folders, teachers, tmp_path)
    assert "Resuming after step 2" in capsys.readouterr().err
    assert all(map(torch.equal, trained_tensors(tmp_path), trained_tensors(learned(method))))
    assert not all(map(torch.equal, trained_tensors(tmp_path), interrupted))


@pytest.mark.parametrize(
    "method", [*LEARNED, *VARIANTS, "copa", "copa-tsa", "sur", "finetune-linear:query_moments=own"]
)
def test_a_classifier_is_the_same_after_loading(folders, learned, tmp_path, method):
    name = method.partition(":")[0]
    run = learned(method if method in VARIANTS else name if name in LEARNED else "urt" if name == "sur" else "cnaps")
    quick = {"steps": 2} if name in ("copa-tsa", "finetune-linear") else {}
    model = um.FewShotClassifier(run, method, **quick).fit(folders[0] / "val")
    model.save(tmp_path / "model.pt")
    expected, again = model.predict_proba(folders[0] / "val"), um.FewShotClassifier.load(tmp_path / "model.pt")
    assert_close(again.predict_proba(folders[0] / "val"), expected, 1e-4)
    if "own" not in method:
        assert_close(again.predict_proba(folders[0] / "val/alpha-val0/00.png"), expected[:1], 1e-3)
    refitted = again.fit(folders[0] / "val")  # so the file holds the learned state too
    assert_close(refitted.predict_proba(folders[0] / "val"), expected, 1e-4)


def test_the_command_line_from_training_to_a_table(folders, teachers, tmp_path, command):
    data = [part for folder in folders for part in ("--data", folder)]
    backbones = [part for teacher in teachers for part in ("--backbone", teacher)]
    command("train", *data, *backbones, "--method", "urt:keys=8", "--steps", 2, "--out", tmp_path / "urt")
    methods = "--methods", "urt,sur,ncc", "--episodes", 2
    table = command("evaluate", *data, "--backbone", tmp_path / "urt", *methods, "--out", tmp_path / "results.json")
    assert "urt" in table
    alone = um.evaluate(teachers, folders, "ncc", episodes=2)["domains"]["beta"]["ncc"]
    assert um.evaluate(tmp_path / "urt", folders, "ncc", episodes=2)["domains"]["beta"]["ncc"] == alone
    helps = [" ".join(command(name, "--help").split()).replace("- ", "-") for name in ("evaluate", "fit", "train")]
    assert all(name in text for text in helps[:2] for name in METHODS) and all(name in helps[2] for name in LEARNED)


def test_urt_on_bare_features(learned):
    first = um.load_backbone(learned("urt"))
    features, labels = [torch.randn(9, 128) for _ in (first, *first.companions)], torch.arange(9) % 3
    assert um.fit_head(features, labels, "urt", trained=learned("urt")).logits(features).shape == (9, 3)
    with pytest.raises(um.UserError, match="trained=RUN"):
        um.fit_head(features, labels, "urt")


def test_a_frozen_backbone_stays_as_it_was_and_gathers_states(folders, learned, tmp_path):
    start = um.load_backbone(learned("cnaps"))
    result = train_method("tri-m", folders, [start], tmp_path)
    assert list(um.load_backbone(tmp_path).states) == ["cnaps", "tri-m"] and list(start.states) == ["cnaps"]
    assert all(map(torch.equal, result.state_dict().values(), start.state_dict().values()))
    assert all(weight.requires_grad for weight in start.parameters())


def test_what_a_method_cannot_use_is_refused_before_any_work(folders, teachers, learned, tmp_path):
    no_norms = um.Backbone(
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(1, 4)), um.load_backbone(teachers[0]).preprocess
    )

    def train(**options):
        um.train(folders, tmp_path / "run", steps=1, **options)

    def evaluate(backbone, method):
        um.evaluate(backbone, folders, method, episodes=1, out=tmp_path / "run")

    for call, message in [
        (lambda: train(method="urt", backbone=teachers[0]), "Give several backbones"),
        (lambda: train(method="urt", backbone=[teachers[0], no_norms]), "give checkpoints"),
        (lambda: train(method="cnaps"), "needs a trained one"),
        (lambda: train(method="cnaps", backbone=teachers), "adapts one backbone"),
        (lambda: train(method="cnaps", backbone=no_norms), "BatchNorm2d.*has none"),
        (lambda: train(method="alfa", backbone=teachers), "trains one backbone"),
        (lambda: train(method="pa"), "nothing to train"),
        (lambda: train(method="protonet", tasks=2), "leave out tasks"),
        (lambda: train(backbone="conv4", pretrained=True), "no pretrained weights"),
        (lambda: evaluate(teachers[0], "urt"), "Give several backbones"),
        (lambda: evaluate(teachers, "urt"), "train --method urt"),
        (lambda: evaluate(learned("cnaps"), "flute"), "has that of cnaps.*train --method flute"),
        (lambda: evaluate(learned("cnaps"), "cnaps:norm=task"), "trained with norm=batch"),
        (lambda: evaluate([learned("urt"), teachers[0]], "urt"), "only backbone"),
        (lambda: evaluate(no_norms, "tri-m"), "BatchNorm2d"),
        (lambda: um.fit_head(torch.eye(4), [0, 0, 1, 1], "cnaps"), "needs images"),
        (
            lambda: um.fit_head(torch.eye(128), [0, 1] * 64, name := "protonet-euclidean", trained=learned(name)),
            "needs images",
        ),
        (lambda: train(method="protonet", compile=True), "Leave out --compile"),
    ]:
        with pytest.raises(um.UserError, match=message):
            call()
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("method", LEARNED)
def test_mixed_precision(folders, teachers, tmp_path, method):
    train_method(method, folders, teachers, tmp_path, steps=1, amp=True)
    assert math.isfinite(logged(tmp_path)[1])


def test_a_diverging_method_is_stopped_and_never_saved(folders, teachers, tmp_path):
    with pytest.raises(um.UserError, match=r"not finite|NaN or infinite"):
        train_method("simple-cnaps", folders, teachers, tmp_path, lr=1e9, optimiser="sgd")
    assert not (tmp_path / "best.pt").exists()


def test_finetune_equals_a_plain_statement_of_it():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten())
    pixels, labels = np.random.default_rng(0).integers(256, size=(12, 6, 6, 3), dtype=np.uint8), torch.arange(9) % 3
    images = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    backbone = um.Backbone(network, lambda images: torch.tensor(np.stack(list(images))).permute(0, 3, 1, 2) / 255)
    model = um.FewShotClassifier(backbone, "finetune", steps=4, lr=0.01).fit(pixels[:9], labels)
    optimiser = torch.optim.Adam(network.eval().parameters(), 0.01)
    for _ in range(5):
        z = network(images)
        logits = 10 * functional.normalize(z) @ functional.normalize(z[:9].view(3, 3, -1).mean(0)).T
        optimiser.zero_grad()
        functional.cross_entropy(logits[:9], labels).backward()
        optimiser.step()
    assert_close(model.predict_proba(pixels[9:]), logits[9:].softmax(1), 1e-4)


def paper(method, names=("ilsvrc_2012", "dtd", "fungi")):
    choices = Choices(list(names), False, "paper", None, {"method": method})
    return choices.resolve(), choices.method


def test_the_papers_settings():
    def shares(method):
        found = np.array([domain.share for domain in paper(method)[0].domains.values()])
        return (found / found.sum()).tolist()

    assert shares("urt") == [0.5, 0.25, 0.25] and shares("flute") == pytest.approx([2 / 3, 1 / 6, 1 / 6])
    for method, tasks, lr in [("cnaps", 110_000, 5e-4), ("cnaps:norm=task", 40_000, 1e-3), ("tri-m", 150_000, 2e-3)]:
        settings, _ = paper(method, ("dtd", "mscoco"))
        assert (settings.steps * settings.tasks, settings.lr, settings.trained_domains) == (tasks, lr, ["dtd"])
        assert (settings.max_ways, settings.max_support, settings.keep, settings.augment) == (
            40,
            400,
            "majority",
            False,
        )
    settings, method = paper("proto-maml")
    assert [domain.validate for domain in settings.domains.values()] == [True, False, False]
    assert (method.lr, method.training_steps, method.steps, settings.weight_decay) == (0.0199, 1, 6, 2 * 7.16e-4)
    assert schedule(settings, 1000) == 0.766**2 and paper("proto-maml", ["ilsvrc_2012"])[1].training_steps == 6
    assert paper("finetune-linear")[0].backbone == "wide-resnet" and paper("alfa")[1].steps == 6
    assert paper("protonet-euclidean")[1].moments == "support"


def test_restarts_that_double_equal_torchs():
    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimiser, 5, 2)
    for step in range(40):
        assert schedule(Settings(restart=5, restart_growth=2), step) == pytest.approx(scheduler.get_last_lr()[0])
        optimiser.step()
        scheduler.step()


def test_which_weights_are_kept():
    kept, one_far_better = {"a": 50, "b": 50, "c": 50}, {"a": 99, "b": 49, "c": 49}
    assert [is_better(rule, one_far_better, 50, kept) for rule in ("best", "majority", "last")] == [True, False, True]
    assert is_better("majority", {"a": 51, "b": 51, "c": 0}, 50, kept)


def test_caps_on_episodes(folders):
    sampler = EpisodeSampler(um.load_domain(folders[0]), "train", caps=Caps(6, 9, 2))
    sizes = [
        (len(episode.classes), len(episode.support), len(episode.query)) for episode in map(sampler.sample, range(50))
    ]
    ways, support, queries = np.max(sizes, 0)
    assert ways == 6 < support <= 9 and queries == 12


@pytest.mark.slow
@pytest.mark.parametrize("method", [name for name in LEARNED if name != "urt"])
def test_on_its_papers_network(folders, tmp_path, method):
    backbone = paper(method)[0].backbone
    if not as_method(method).trains_backbone:
        um.train(
            folders,
            backbone := tmp_path / "start",
            **SMALL | {"backbone": "resnet18", "image_size": 32, "steps": 1, "lr": 0.01},
        )
    shape = {"ways": 3, "shots": 2, "queries": 1, "batch_size": 4, "tasks": 1, "val_episodes": 1, "image_size": 32}
    text = f"{method}:steps=1" if method in ("finetune-linear", "flute", "proto-maml", "alfa") else method
    um.train(folders[0], tmp_path / "run", method=text, backbone=backbone, steps=1, **shape)
    # Each query is one of the support images, far from the others, so a working method labels it rightly.
    images = [np.full((32, 32, 3), colour, np.uint8) for colour in ((255, 0, 0), (0, 255, 0), (0, 0, 255))]
    model = um.FewShotClassifier(tmp_path / "run", method, **({"steps": 25} if method == "finetune-linear" else {}))
    found = model.fit(images * 2, list("abc") * 2).predict_proba(images)
    if method == "cnaps":  # whose generated head knows nothing yet, but follows the labels
        relabelled = model.fit(images * 2, list("cba") * 2).predict_proba(images)
        assert np.allclose(relabelled[:, ::-1], found, atol=1e-3) and not np.allclose(relabelled, found, atol=1e-3)
    else:
        assert found.argmax(1).tolist() == [0, 1, 2]
