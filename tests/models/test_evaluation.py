import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import neighbors

import url_models as um
from url_models.evaluation import retrieval, sizes, summary
from url_models.evaluation.results import merged


def test_results_equal_fitting_each_episode_by_hand(folders, teachers, tmp_path, device):
    domain, backbone, reads = um.load_domain(folders[1]), um.load_backbone(teachers[0]).to(device), []
    counted = replace(domain, read=lambda numbers: domain.read(reads.append(number) or number for number in numbers))
    methods = ["ncc", "pa", "mokd:gamma=1:search=both", "whitened"]
    um.evaluate(backbone, counted, ",".join(methods), episodes=6, out=tmp_path / "results.json")
    results, episodes = json.loads((tmp_path / "results.json").read_text()), um.sample_episodes(domain, 6)
    assert sorted(reads[sizes.SAMPLE :]) == sorted(
        {number for episode in episodes for number in (*episode.support, *episode.query)}
    )
    for method in methods:
        expected = []
        for episode in episodes:
            head = um.fit_head(backbone.embed(domain.read(episode.support)), episode.support_labels, method)
            expected.append(
                100 * np.mean(head.predict(backbone.embed(domain.read(episode.query))) == episode.query_labels)
            )
        entry = results["domains"]["beta"][method]
        assert entry["episodes"] == pytest.approx(expected)
        assert (entry["mean"], entry["ci95"]) == pytest.approx((np.mean(expected), 1.96 * np.std(expected) / 6**0.5))


def test_auto_in_evaluate_is_the_classifiers(folders, teachers):
    domain, shape, expected = um.load_domain(folders[1]), {"episodes": 4, "shots": 2}, []
    for episode in um.sample_episodes(domain, **shape):
        model = um.FewShotClassifier(teachers[0]).fit(domain.read(episode.support), episode.support_labels)
        expected.append(100 * model.score(domain.read(episode.query), episode.query_labels))
    found = um.evaluate(teachers[0], domain, "auto,whitened", **shape)["domains"]["beta"]
    assert found["auto"]["episodes"] == pytest.approx(expected) and found["auto"]["mean"] > found["whitened"]["mean"]


def test_seeds_curves_and_own_heads(folders, teachers):
    def nearest(features, labels):
        return neighbors.KNeighborsClassifier(1, metric="cosine").fit(features, labels)

    options = {"episodes": 3, "device": "cpu"}
    results = um.evaluate(teachers[0], folders, ["ncc,pa:steps=5,knn", nearest], seed=[0, 1], curves=True, **options)
    found = results["domains"]["beta"]
    assert found["nearest"]["episodes"] == found["knn"]["episodes"]
    assert found["pa:steps=5"]["curve"][::5] == pytest.approx([found["ncc"]["mean"], found["pa:steps=5"]["mean"]])
    second = um.evaluate(teachers[0], folders[1], "ncc", seed=1, **options)["domains"]["beta"]["ncc"]
    assert found["ncc"]["episodes"][3:] == second["episodes"] and found["ncc"]["seed_means"][1] == second["mean"]
    assert results["summary"]["means"]["unseen"]["ncc"]["mean"] == found["ncc"]["mean"]


def test_a_head_that_ignores_its_input_is_at_chance(folders, teachers):
    def by_position(features, labels):
        classes = labels.unique()
        return SimpleNamespace(predict=lambda query: classes.repeat_interleave(len(query) // len(classes)))

    found = um.evaluate(teachers[0], folders[1], [by_position], episodes=40, ways=5)["domains"]["beta"]
    assert found["by_position"]["mean"] == pytest.approx(20, abs=5)


def test_an_exception_in_a_callers_head_names_its_place(folders, teachers):
    heads = iter([um.fit_head, um.fit_head, None])
    with pytest.raises(TypeError, match="episode 2 of beta mine"):
        um.evaluate(teachers[0], folders[1], {"mine": lambda *support: next(heads)(*support)}, episodes=3)


def test_several_teachers(folders, teachers):
    found = um.evaluate(teachers, folders[0], "sur,ncc,ncc:teachers=sum,ncc:teachers=best", episodes=4)["domains"][
        "alpha"
    ]
    alone = [
        um.evaluate(teacher, folders[0], "ncc", episodes=4)["domains"]["alpha"]["ncc"]["mean"] for teacher in teachers
    ]
    assert found["ncc:teachers=best"]["mean"] == max(alone)
    assert all(entry["mean"] > 50 for entry in found.values())


def test_preset_then_config_then_the_methods_text(folders, teachers):
    data, config = (
        [f"omniglot={folders[0]}", f"traffic_sign={folders[1]}"],
        {"domains": {"omniglot": {"mokd": {"lr": 2}}}},
    )
    found = um.evaluate(teachers[0], data, "mokd,mokd:gamma=7", episodes=1, preset="paper", config=config)["domains"]
    chosen = [
        [entry["options"][key] for key in ("lr", "gamma", "weight_decay")]
        for one in found.values()
        for entry in one.values()
    ]
    assert chosen == [[2, 1, 0.25], [2, 7, 0.25], [1, 3, 0], [1, 7, 0]]
    with pytest.raises(um.UserError, match="'alpha'"):
        um.evaluate(teachers[0], folders, preset="paper")


def test_training_classes_under_test_are_named(folders, teachers, tmp_path):
    with pytest.warns(UserWarning, match="8 evaluated classes.*alpha-train0"):
        um.evaluate(teachers[0], f"renamed={folders[0]}", "ncc", episodes=1, split="all")
    leaky = shutil.copytree(folders[1], tmp_path / "leaky")
    (leaky / "test/beta-test0").rename(leaky / "test/beta-train3")
    with pytest.warns(UserWarning, match="1 evaluated classes.*beta-train3"):
        um.evaluate(teachers[0], leaky, "ncc", episodes=1)


def test_ranks_tie_as_meta_datasets():
    entries = {name: {"mean": mean, "ci95": 1} for name, mean in zip("abcde", (70, 69, 68, 60, 67.9), strict=True)}
    assert summary.ranks(entries) == {"a": 1.5, "b": 1.5, "c": 3.5, "e": 3.5, "d": 5}


def test_only_the_same_episodes_are_paired(folders, teachers):
    a, b, c = (
        um.evaluate(backbone, folders[0], "ncc", episodes=5, seed=seed)
        for backbone, seed in zip([*teachers, teachers[0]], (0, 0, 1), strict=True)
    )
    (found,) = summary.summarise(merged({"a": a, "b": b, "c": c}))["differences"]
    differences = np.subtract(*(results["domains"]["alpha"]["ncc"]["episodes"] for results in (b, a)))
    assert (found["method"], found["baseline"]) == ("b: ncc", "a: ncc")
    assert found["ci95"] == pytest.approx(1.96 * differences.std() / 5**0.5)


def test_the_report_is_one_page_where_names_stay_text(folders, teachers, tmp_path):
    domain = um.load_domain(folders[0], name := "<script>$\\nomath$")
    um.evaluate(teachers[0], domain, {"_<b>": "ncc", "m": "mokd"}, episodes=3, curves=True, out=tmp_path / "a.json")
    bare = {"format": 1, "settings": {}, "domains": {name: {"x": {"mean": 50, "ci95": 1, "episodes": []}}}}
    (tmp_path / "b.json").write_text(json.dumps(bare), encoding="utf-8-sig")
    page = um.report([tmp_path / "a.json", tmp_path / "b.json"], tmp_path / "report.html").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 4


def test_diagnostics_show_what_mokd_did(task):
    x, labels, *_ = task
    found, order = um.diagnose(x, labels), labels.argsort(stable=True)
    z = torch.nn.functional.normalize(x[order] @ (head := um.fit_head(x, labels, "mokd")).weight.T)
    np.testing.assert_allclose(found.after, z @ z.T, atol=1e-12)
    assert found.scales[found.power.argmax()] == head.scorer.scale


def test_recall_over_blocks_equals_scikit_learns(folders, teachers, tmp_path, monkeypatch):
    monkeypatch.setattr(retrieval, "BLOCK", 23)
    found = um.retrieve(teachers[0], folders[1], split="all", ks=(1, 3, 500), picture=tmp_path / "near.png")
    features = um.load_backbone(teachers[0]).embed_domain(um.load_domain(folders[1]), np.arange(200)).double()
    same = (
        neighbors.NearestNeighbors(metric="cosine").fit(features).kneighbors(None, 3)[1] // 10
        == np.arange(200)[:, None] // 10
    )
    expected = {"1": 100 * same[:, 0].mean(), "3": 100 * same.any(1).mean(), "500": 100}
    assert found["domains"]["beta"]["recall"] == pytest.approx(expected)
    assert (tmp_path / "near.png").read_bytes().startswith(b"\x89PNG")
