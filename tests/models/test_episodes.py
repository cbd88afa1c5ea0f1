import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import url_models as um
from url_models.data.specification import read_specification

SPECIFICATIONS = "ilsvrc_2012 omniglot aircraft cu_birds dtd quickdraw fungi vgg_flower traffic_sign mscoco".split()


def domain_of(sizes, name="made"):
    return um.Domain(name, [um.ImageClass(f"class {number}", "test", size) for number, size in enumerate(sizes)], None)


@pytest.mark.parametrize("count", [400, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SPECIFICATIONS)
def test_statistics_match_meta_dataset(real_data, golden, name, count):
    path, expected = real_data / f"meta_dataset_specs/{name}_dataset_spec.json", golden("episodes")[name]
    domain = read_specification(path)
    assert len(domain.class_numbers("test")) == expected["test_classes"]
    episodes = um.sample_episodes(domain, count)
    for key, field in (("ways", "classes"), ("support", "support"), ("query", "query")):
        mean = np.mean([len(getattr(episode, field)) for episode in episodes])
        assert abs(mean - expected[key]["mean"]) <= 4 * expected[key]["std"] * (1 / count + 1 / 20_000) ** 0.5


@given(st.lists(st.integers(6, 300), min_size=5, max_size=70), st.sampled_from(["standard", "5shot", "1shot"]))
def test_an_episode_is_well_formed(sizes, protocol):
    domain = domain_of(sizes)
    for episode in um.sample_episodes(domain, 3, protocol=protocol):
        numbers = np.concatenate([episode.support, episode.query])
        labels = np.concatenate([episode.support_labels, episode.query_labels])
        assert len(set(numbers)) == len(numbers)
        owners = domain.starts.searchsorted(numbers, "right") - 1
        assert [f"class {owner}" for owner in owners] == [episode.classes[label] for label in labels]
        shots, queries = np.bincount(episode.support_labels), np.bincount(episode.query_labels)
        smallest = min(sizes[owner] for owner in owners)
        assert 5 <= len(shots) <= (5 if protocol == "1shot" else 50)
        assert set(queries) == {min(10, smallest - 5 if protocol == "5shot" else smallest // 2)}
        assert shots.min() >= 1 and shots.sum() <= 500
        assert protocol == "standard" or set(shots) == {int(protocol[0])}


def test_an_episode_depends_on_seed_and_number_alone():
    first, second = um.sample_episodes(domain_of([30] * 9), 4), um.sample_episodes(domain_of([30] * 9, "other"), 9)
    assert all(np.array_equal(a.support, b.support) for a, b in zip(first, second, strict=False))
    assert not np.array_equal(first[0].support, um.sample_episodes(domain_of([30] * 9), 1, seed=1)[0].support)


def test_small_classes_are_named():
    with pytest.warns(UserWarning, match=r"fewer than 6 images: class 0 \(3\)"):
        episodes = um.sample_episodes(domain_of([3] + [20] * 5), 5, protocol="5shot")
    assert all("class 0" not in episode.classes for episode in episodes)
    with pytest.raises(um.UserError, match=r"4 usable classes.*needs 5"):
        um.sample_episodes(domain_of([20] * 4))
