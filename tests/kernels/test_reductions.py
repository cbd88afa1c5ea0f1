"""The reductions without a gradient, on every path, against the reference and against brute force."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastkernels as fk
from fastkernels import reference
from fastkernels._inputs.arguments import KERNELS, Request
from fastkernels._native import reductions
from tests.helpers import assert_close, assert_matches_reference, related


def request(kernel="rbf", scales=(0.1, 1.0)):
    return Request("hsic", kernel, True, list(scales), [0.0, 0.0], 0.0, None, False)


@pytest.mark.parametrize(
    ("dtype", "kernel", "width"),
    [
        (torch.float32, "rbf", None),
        (torch.bfloat16, "energy", 2),
        (torch.float64, "polynomial", 3),
        (torch.float32, "imq", 0),
    ],
    ids=str,
)
def test_quadratic_forms(target, tiles, dtype, kernel, width):
    x, y = related(203, 33, width or 0)
    x, y = x.to(dtype), None if width is None else y.to(dtype) if width else y
    vectors = torch.randint(-1, 2, (203, 101))
    found, expected = (module.quadratic_forms(x, y, vectors, request(kernel)) for module in (reductions, reference))
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted, 1e-9 if dtype == torch.float64 else 2e-5)


@pytest.mark.parametrize("n", [256, 530])  # a cover with twin tiles, and one without
def test_forms_of_several_tile_rows_and_narrow_kernels(target, tiles, n):
    (x, y), vectors = related(n, 3, 2), 2 * torch.randint(2, (n, 9)) - 1
    found, expected = (
        module.quadratic_forms(x, y, vectors, request(scales=[0.001, 9])) for module in (reductions, reference)
    )
    for actual, wanted in zip(found[0], expected[0], strict=True):
        assert_close(actual, wanted, 1e-4)


@pytest.mark.parametrize("chosen", [None, 0, 13, 50])
def test_every_path_draws_the_same_resamples(target, chosen):
    found = reductions.resamples(torch.empty(50), 70, chosen, 2**61 + 5, 1000)
    assert torch.equal(found.cpu(), reference.resamples(50, 70, chosen, 2**61 + 5, 1000))
    assert (found.abs().sum(0) == (50 if chosen is None else chosen)).all()


@pytest.mark.needs("scipy")
@pytest.mark.parametrize(("chosen", "outcomes"), [(3, 35), (None, 128)])
def test_every_resample_is_as_likely_as_any_other(chosen, outcomes):
    from scipy import stats

    drawn = (reductions.resamples(torch.empty(7), 40_000, chosen, 1, 0) > 0).long()
    codes = (drawn << torch.arange(7)[:, None]).sum(0)
    counts = codes.unique(return_counts=True)[1]
    assert len(counts) == outcomes and stats.chisquare(counts).pvalue > 0.01
    assert stats.chi2_contingency(stats.contingency.crosstab(codes[::2] % 8, codes[1::2] % 8).count).pvalue > 0.01


@pytest.mark.parametrize(("mean", "dtype"), [(0, torch.float32), (0, torch.bfloat16), (1000, torch.float32)], ids=str)
def test_kid_keeps_its_digits_with_any_mean(target, mean, dtype):
    """Half of the numbers are equal, so in a plain float32 product their roundings would add up."""
    x, y = ((1.7 * torch.randn(n, 300).relu() + mean + shift).to(dtype) for n, shift in ((260, 0), (300, 0.03)))
    k = [(a.double() @ b.double().T / 300 + 1) ** 3 for a, b in ((x, x), (y, y), (x, y))]
    within = sum((matrix.sum() - matrix.trace()) / (len(matrix) * (len(matrix) - 1)) for matrix in k[:2])
    assert_close(fk.kid(x, y), within - 2 * k[2].mean(), 1e-5)


@pytest.mark.parametrize("kernel", ["rbf", "energy"])
def test_witness(target, tiles, kernel):
    x, y = torch.randn(130, 3) + 50, torch.randn(71, 3) + 50.5
    distances = torch.cdist(rows := torch.cat([x, y]).double(), rows)
    values = -distances if kernel == "energy" else (-distances.square() / (torch.pdist(rows).median() ** 2)).exp()
    values = values.fill_diagonal_(torch.nan)
    expected = values[:, 130:].nanmean(1) - values[:, :130].nanmean(1)
    assert_close(torch.cat(fk.witness(x, y, kernel=kernel, scale=0.5)), expected, 1e-5)
    with fk.use_backend("reference"):
        assert_close(torch.cat(fk.witness(x, y, kernel=kernel, scale=0.5)), expected, 1e-5)


@pytest.mark.parametrize("split", [0, 70, 128])
@pytest.mark.parametrize("ties", [False, True])
def test_neighbours(target, tiles, split, ties):
    x = torch.randint(4, (210, 4)).float() if ties else torch.randn(210, 35).double()
    found, expected = reductions.neighbours(x, 7, split), reference.neighbours(x, 7, split)
    assert torch.equal(found[0], expected[0]) and torch.equal(found[1], expected[1])


@given(
    seed=st.integers(0, 999), m=st.integers(2, 130), n=st.integers(2, 130), width=st.integers(1, 5), k=st.integers(1, 9)
)
def test_precision_and_recall_by_brute_force(seed, m, n, width, k):
    torch.manual_seed(seed)
    real, generated, k = torch.randn(m, width).double(), 1.5 * torch.randn(n, width).double(), min(k, m - 1, n - 1)
    radii, across = (
        [torch.cdist(rows, rows).kthvalue(k + 1).values for rows in (real, generated)],
        torch.cdist(real, generated),
    )
    in_real, in_generated = across < radii[0][:, None], across < radii[1]
    shares = [
        share.double().mean().item()
        for share in (in_real.any(0), in_generated.any(1), in_real.sum(0).double() / k, in_real.any(1))
    ]
    assert fk.precision_recall(real, generated, k) == pytest.approx(shares)


@pytest.mark.parametrize(
    ("n", "d", "dtype"), [(700, 50, torch.float32), (203, 131, torch.float32), (150, 70, torch.bfloat16)], ids=str
)
def test_a_set_against_itself(target, n, d, dtype):
    """Each radius ties with a distance across the sets, wherever in a tile or a vector the two copies lie."""
    x = (torch.randn(n, d) + (10 if dtype == torch.float32 else 0.5)).to(dtype)
    assert fk.precision_recall(x, x) == (1, 1, 1, 1)


def test_repeated_rows_hold_their_copies(target):
    x = torch.randn(25, 32)
    assert fk.precision_recall(x.repeat(6, 1), x.repeat(6, 1)) == (1, 1, 6 / 5, 1)
    collapsed = fk.precision_recall(x, x[:2].repeat(9, 1))
    assert (collapsed.precision, collapsed.recall) == (1, 2 / 25)


@pytest.mark.parametrize("kernel", ["polynomial", "energy"])
@pytest.mark.parametrize("unbiased", [False, True])
def test_gradients_of_the_kernels_without_a_bandwidth(target, tiles, kernel, unbiased):
    x, y = related(110, 6, 3, torch.float64)
    x[5], options = x[4], {"kernel": kernel, "unbiased": unbiased}
    assert_matches_reference(lambda x, y: fk.cka(x, y, sizes=[101, 9], **options), x + 1, y)
    assert_matches_reference(lambda x, y: fk.MMDLoss(**options)(x[:40, :3], y), x, y)
    assert_matches_reference(lambda x, y: fk.hsic_with_variance(x, y, kernel=kernel), x, y)
    assert_close(fk.cka_matrix([x.float()], [y.float()], **options)[0, 0], fk.cka(x, y, **options), 1e-5)


def test_kernels_by_their_definitions():
    x, y = torch.randn(2, 30, 4).double() + torch.tensor([0, 0.5])[:, None, None]
    energy = 2 * torch.cdist(x, y).mean() - torch.cdist(x, x).mean() - torch.cdist(y, y).mean()
    assert_close(fk.mmd(x, y, kernel="energy", unbiased=False), energy, 1e-7)
    k = [(a @ b.T / 4 + 1) ** 3 for a, b in ((x, x), (y, y), (x, y))]
    assert_close(
        fk.kid(x.float(), y.float()),
        sum((matrix.sum() - matrix.trace()) / 870 for matrix in k[:2]) - 2 * k[2].mean(),
        1e-6,
    )
    correlation = fk.cka(
        torch.arange(1.0, 6).double(), torch.tensor([1.0, 2, 9, 4, 4]), kernel="energy", unbiased=False
    )
    assert_close(correlation.sqrt(), 0.762676242417, 1e-11)
    a, b = (torch.nn.functional.normalize(rows) for rows in (x, y))
    means = [(-torch.cdist(p, q).square() / 200).exp().mean() for p, q in ((a, a), (b, b), (a, b))]
    assert_close(fk.cmmd(x.float(), 1e-20 * y.float()), 1000 * (means[0] + means[1] - 2 * means[2]), 1e-5)
    assert torch.autograd.gradcheck(fk.kid, [rows[:5].requires_grad_() for rows in (x, y)])


def test_the_reference_has_every_kernel_and_no_other():
    x = torch.randn(9, 2)
    assert len(
        {reference.centred_kernel(x, None, request(kernel, [1.0]))[0][0, 1].item() for kernel in KERNELS}
    ) == len(KERNELS)
    with pytest.raises(NotImplementedError):
        reference.centred_kernel(x, None, request("laplace"))


def test_mutual_neighbours():
    x, y = related(300, 8, 5, torch.float64)

    def nearest(rows):
        rows = torch.nn.functional.normalize(rows)
        return [set(neighbours) for neighbours in (rows @ rows.T).fill_diagonal_(-2).topk(7).indices.tolist()]

    assert_close(
        fk.mutual_knn(x, y, 7), sum(len(a & b) for a, b in zip(nearest(x), nearest(y), strict=True)) / 2100, 1e-6
    )
    assert fk.mutual_knn(torch.ones(300, 2), torch.ones(300, 3)) < 0.2
    model = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.ReLU(inplace=True)).double()
    found = fk.compare_models(model, model, x.split(37), measure="mutual_knn", k=7)
    assert_close(found.matrix[0, 1], fk.mutual_knn(model[0](x), model(x), 7), 1e-6)
    assert (found.samples, found.measure) == (300, "mutual_knn")


@pytest.mark.parametrize("function", [fk.witness, fk.two_sample_test, fk.kid, fk.cmmd, fk.precision_recall])
def test_mistakes_with_two_sets(function):
    x = torch.randn(20, 3)
    for other, message in (
        (x[:, :2], "width"),
        (x[:0], "at least"),
        (x.index_fill(0, torch.tensor([7]), torch.nan), "row 7 has NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            function(x, other)


def test_too_many_neighbours():
    x = torch.randn(20, 3)
    for call in (lambda: fk.precision_recall(x, x[:5]), lambda: fk.mutual_knn(x, x, 20)):
        with pytest.raises(ValueError, match="k: expected fewer"):
            call()


@pytest.mark.slow
@pytest.mark.needs("torchmetrics", "torch_fidelity", "dcor", "prdc")
def test_against_other_packages():
    import dcor
    import prdc
    from torchmetrics.image.kid import KernelInceptionDistance

    real, generated = torch.randn(2, 400, 24).double().relu() * torch.tensor([1, 1.2])[:, None, None]
    arrays = real.numpy(), generated.numpy()
    assert fk.precision_recall(real.float(), generated.float())._asdict() == pytest.approx(
        prdc.compute_prdc(*arrays, 5)
    )
    assert_close(fk.mmd(real, generated, kernel="energy", unbiased=False), dcor.energy_distance(*arrays), 1e-9)
    other = arrays[0][:, :5] + arrays[1][:, :5]
    assert_close(
        fk.cka(real, other, kernel="energy", unbiased=False), dcor.distance_correlation_sqr(arrays[0], other), 1e-9
    )
    assert_close(fk.cka(real, other, kernel="energy"), dcor.u_distance_correlation_sqr(arrays[0], other), 1e-9)
    metric = KernelInceptionDistance(torch.nn.Identity(), subsets=1, subset_size=400)
    metric.update(real, real=True)
    metric.update(generated, real=False)
    assert_close(fk.kid(real, generated), metric.compute()[0], 1e-9)
