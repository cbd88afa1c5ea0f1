"""`demo`."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import url_models as um
from url_models.cli.shared import Device
from url_models.limits import require_at_least
from url_models.progress import note

_ABOUT = """\
The data: letters and symbols drawn on the spot in matplotlib's fonts, and textures made of random waves. All three are
synthetic, and are tested on classes held out from training. The unseen domain is real: scikit-learn's 8×8 handwritten
digits. The backbone is a small conv4, so these are not the papers' figures. MOKD has γ = 1, as its paper has on
drawn domains such as Omniglot, QuickDraw and MNIST."""


def demo(
    out: Annotated[Path | None, Option(help="Keep the checkpoints, results and report in this folder.")] = None,
    steps: Annotated[int, Option(help="For each teacher and for the student.")] = 300,
    episodes: Annotated[int, Option(help="For each domain.")] = 100,
    device: Device = None,
) -> None:
    """Teachers, distillation and evaluation on built-in data, offline."""
    from url_models.data import synthetic
    from url_models.storage.writer import claim

    require_at_least(1, steps=steps, episodes=episodes)
    print(_ABOUT, end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder, domains = out or Path(scratch), synthetic.made_domains()
        claim(folder / "results.json", "results")
        claim(folder / "report.html", "report")
        settings: dict[str, Any] = {"backbone": "conv4", "image_size": synthetic.SIZE, "steps": steps, "device": device}
        teachers = []
        for domain in domains:
            note(f"Training a teacher on {len(domain.training_classes())} classes of {domain.name}")
            teachers.append(um.train(domain, folder / domain.name, **settings))
        note("Distilling the teachers into one backbone")
        settings["batch_size"] = 48
        um.distill(domains, teachers, folder / "url", **settings)
        tested, path = [*domains, synthetic.digits()], folder / "results.json"
        results = um.evaluate(
            folder / "url/best.pt", tested, "ncc,pa,mokd:gamma=1,auto", episodes=episodes, device=device, out=path
        )
    print(um.format_results(results))
    if out:
        note(f"Wrote {path} and {um.report(path, out / 'report.html')}")
