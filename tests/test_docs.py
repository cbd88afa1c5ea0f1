"""The manual's Python examples run, its commands parse, and its links lead somewhere."""

import doctest
import inspect
import re
import runpy
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("tests.url_models_dependencies")

import typer
from sklearn.datasets import load_sample_images

import fastkernels as fk
import url_models as um
from tests.models.helpers import SMALL, write_classes, write_domain
from tests.models.stand_ins import use_bag_of_words, use_text_side
from url_models.backbones import loading
from url_models.cli import app
from url_models.training.choices import Choices

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}


def blocks(language):
    return [
        pytest.param(text, id=f"{path.stem}-{number}")
        for path, page in PAGES.items()
        if path.parent.name != "tutorials"
        for number, text in enumerate(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))
    ]


@pytest.fixture(scope="module")
def users_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("user")
    for seed, name in enumerate(("alpha", "beta")):
        write_domain(root / "data" / name, seed)
    um.train(root / "data/alpha", root / "runs/alpha", **SMALL)
    write_classes(root / "support", {"cat": 4, "dog": 3})
    (root / "new").mkdir()
    shutil.copy(root / "support/cat/00.png", root / "new/photo.png")
    return root


@pytest.fixture
def as_a_user(users_folder, monkeypatch):
    monkeypatch.chdir(users_folder)
    monkeypatch.setattr(loading, "load_pretrained", lambda name: um.load_backbone("runs/alpha"))  # no download
    use_text_side(monkeypatch, {})
    use_bag_of_words(monkeypatch)


@pytest.mark.parametrize("example", blocks("python"))
def test_python(example, as_a_user):
    exec(example, names := {})
    for expression, about, stated in re.findall(r"^print\((.*)\)  # (about )?(-?[\d.]+)$", example, re.MULTILINE):
        assert eval(expression, names) == pytest.approx(float(stated), abs=0.01 if about else 0), expression


@pytest.mark.slow
@pytest.mark.needs("transformers", "accelerate", "onnxruntime")
@pytest.mark.parametrize("name", ["cka-loss", "compare-networks", "find-a-drift", "your-photos"])
def test_a_tutorial_runs_from_nothing(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, text in re.findall(r"```(\w+)\n(.*?)```", PAGES[ROOT / f"docs/tutorials/{name}.md"], re.DOTALL):
        if language == "python":
            exec(text, names)
        for line in text.splitlines() if language == "sh" else ():
            if line.startswith("url-models "):  # in this process, which has imported torch already
                app(shlex.split(line)[1:], standalone_mode=False)
            else:
                subprocess.run(shlex.split(line), check=True)
    if name == "cka-loss":
        assert names["curves"]["student with CKA"][-1] > names["curves"]["student alone"][-1] + 5
        batch, model = (
            names["tokenizer"](names["texts"], padding=True, return_tensors="pt"),
            names["model"].cpu().eval(),
        )
        ours, theirs = (
            names["embed"](own, batch["input_ids"], batch["attention_mask"]) for own in (model.student, model.teacher)
        )
        assert fk.cka(ours, theirs) > 0.6 and (ours @ ours.T).mean() < (theirs @ theirs.T).mean() + 0.1
    elif name == "compare-networks":
        assert names["found"].matrix.shape == (4, 7) and names["found"].matrix[0].argmax() == 0
    elif name == "find-a-drift":
        clean, smeared, partial = names["compared"].values()
        assert names["found"].pvalue == 0.001 and names["is_smeared"][names["suspects"][:50]].sum() > 45
        assert smeared.precision < clean.precision - 0.05 and partial.recall < clean.recall - 0.1
    else:
        printed, model = capsys.readouterr().out, um.FewShotClassifier.load("classifier.pt")
        assert Path("sorted/lake/lake0.png").exists() and printed.endswith("flower\n")
        assert "misfiled.png" in Path("review.html").read_text(encoding="utf-8").partition("What to label next")[0]
        for pixels in (names["pixels"], load_sample_images().images[0]):
            probabilities, familiarity = names["session"].run(None, {"pixels": pixels[None]})
            np.testing.assert_allclose(probabilities, model.predict_proba(pixels), atol=1e-3)
            np.testing.assert_allclose(familiarity, model.familiarity(pixels), atol=1e-3)


@pytest.mark.slow
def test_making_the_examples_domains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/make_domains.py"))
    assert all(um.sample_episodes(f"data/{name}", 1, split="val") for name in ("alpha", "beta"))


@pytest.mark.parametrize("script", blocks("sh"))
def test_commands(script):
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"(?:url-models|-m url_models) (.*)", script.replace("\\\n", "")):
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)


@pytest.mark.parametrize("text", blocks("toml"))
def test_settings(text):
    assert Choices(["alpha", "beta"], True, None, tomllib.loads(text), {}).resolve().domains["alpha"].batch_size == 128


PUBLIC = {
    name: getattr(package, name) for package in (fk, um) for name in package.__all__ if callable(getattr(package, name))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_explains_each_argument_and_its_example_runs(name, as_a_user):
    documented, runner = PUBLIC[name], doctest.DocTestRunner()
    for parameter in () if name == "UserError" else inspect.signature(documented).parameters.values():
        if parameter.kind is not parameter.VAR_KEYWORD and not parameter.name.startswith("_"):
            assert re.search(rf"^ +{parameter.name}: ", documented.__doc__, re.MULTILINE), parameter.name
    for example in doctest.DocTestFinder().find(documented):
        runner.run(example)
    assert runner.tries and not runner.failures


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: \S+\.(\w+)$", "".join(PAGES.values()), re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)


def test_links():
    for path, page in PAGES.items():
        for file, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), (path, file)
            titles = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            assert not heading or heading in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
            ]


def test_learning_a_kernel():
    found = runpy.run_path(str(ROOT / "examples/learn_a_kernel.py"))
    assert found["weights"].argmax() == 0 and found["after"] < 0.01 < found["before"]


@pytest.mark.slow
def test_removing_an_attribute():
    found = runpy.run_path(str(ROOT / "examples/remove_an_attribute.py"))
    assert min(found["plain"]) > 0.9 and found["penalised"][0] > 0.9 and found["penalised"][1] < 0.6


@pytest.mark.slow
@pytest.mark.needs("transformers")
def test_distilling_text_and_comparing_the_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, *_, last = runpy.run_path(str(ROOT / "examples/distil_text.py"))["losses"]
    found = runpy.run_path(str(ROOT / "examples/compare_text_models.py"))["found"]
    assert last < first / 2 and found.matrix.shape == (3, 6) and (tmp_path / "cka.png").exists()


@pytest.mark.slow
@pytest.mark.needs("causallearn")
def test_finding_causes():
    edges = runpy.run_path(str(ROOT / "examples/find_causes.py"))["edges"]
    assert edges == ["rain --> wet", "sprinkler --> wet", "wet --> slippery"]
