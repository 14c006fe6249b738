"""The special functions that are short formulas in others, against SciPy and its differences."""

import itertools

import numpy as np
import pytest
import scipy.special

import portarr as pa

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

ENDS = [0.0, -0.0, 1, -1, 2, -2, 1e-30, 0.5, -1.5, 90, -180, np.inf, -np.inf, np.nan]
POSITIVE, CHANCES, COUNTS = [0.3, 1, 2.5, 40], [0.01, 0.4, 0.9], [0, 1, 3, 7]
# The points at which each is smooth, by argument. They include those where a formula changes.
SMOOTH = {
    "cbrt gammasgn": [[-30.5, -0.2, 0.3, 8]],
    "exp2 exp10 exprel cosm1 sinc": [[-20, -0.5, 0, 1e-9, 0.49, 1, 3.3]],
    "sindg cosdg": [[-400, 0, 30, 90, 180, 1000]],
    "tandg cotdg": [[-400, 30, 135, 1000]],
    "loggamma ellipkm1": [POSITIVE],
    "ellipk": [[-40, 0, 0.5, 0.99]],
    "kl_div": [POSITIVE, POSITIVE],
    "huber pseudo_huber": [POSITIVE, [-7, -0.1, 0, 2]],
    "boxcox boxcox1p": [POSITIVE, [-2, 0, 1e-9, 0.3, 2]],
    "inv_boxcox inv_boxcox1p": [[-0.4, 0, 0.3, 2], [-0.3, 0, 1e-9, 0.05, 2]],
    "radian": [[-3, 40], [0, 7], [0.5]],
    "betaincc": [POSITIVE, POSITIVE, CHANCES],
    "gdtr gdtrc": [[0.3, 2], POSITIVE, POSITIVE],
    "pdtr pdtrc": [COUNTS, POSITIVE],
    "bdtr bdtrc nbdtr nbdtrc": [COUNTS, [7, 30], CHANCES],
}
POINTS = {name: axes for names, axes in SMOOTH.items() for name in names.split()}
OF_COUNTS = ("pdtr", "bdtr", "nbdtr")


def grid(*axes):
    return list(np.array(list(itertools.product(*axes)), float).T.copy())


@pytest.mark.parametrize("name", POINTS)
def test_values_and_slopes(name):
    ours, theirs, args = (
        getattr(pa.special, name),
        getattr(scipy.special, name),
        grid(*POINTS[name]),
    )
    # Parameters of the incomplete functions have slow derivatives, which have tests of their own.
    last_only = name.startswith((*OF_COUNTS, "gdtr", "betaincc"))
    fixed, moving = (args[:-1], args[-1:]) if last_only else ([], args)

    def total(moving, fixed):
        y = ours(*fixed, *moving)
        return pa.namespace(y).sum(y), y

    (_, y), slopes = pa.compile(pa.value_and_grad(total, has_aux=True))(moving, fixed)
    np.testing.assert_allclose(y, theirs(*args), rtol=1e-12, atol=1e-16 * (name == "sinc"))
    for i, slope in enumerate(slopes, len(fixed)):
        above, below = (theirs(*args[:i], args[i] + h, *args[i + 1 :]) for h in (1e-6, -1e-6))
        expected = (above - below) / 2e-6
        assert np.all(abs(slope - expected) <= 1e-6 * abs(expected) + 1e-8 * (1 + abs(y)))


@pytest.mark.parametrize(
    ("names", "axes"),
    [
        ("cbrt exp2 exp10 exprel cosm1 sinc gammasgn loggamma", [ENDS]),
        ("sindg cosdg tandg cotdg", [[0, 90, -90, 180, -180, 270, 1e-3, 1e9, np.nan]]),
        ("ellipk ellipkm1", [[*ENDS, 1e-307, 1e307, -1e307]]),
        ("kl_div huber", [ENDS, ENDS]),
        ("pseudo_huber", [[-1, 0, 2], [0, 1e-30, -3, 1e100]]),
        ("boxcox boxcox1p inv_boxcox inv_boxcox1p", [ENDS, [0, 1, -1, 0.5, np.nan]]),
        ("pdtr pdtrc", [[-1, 0, 2.5], [-1, 0, 3, np.inf, np.nan]]),
        ("bdtr bdtrc", [[-1, 0, 2.5, 4, 5], [-1, 0, 4], [-1, 0, 0.3, 1, 2, np.nan]]),
        ("nbdtr nbdtrc", [[-1, 0, 2.5], [1, 4], [-1, 0, 0.3, 1, 2, np.nan]]),
        ("gdtr gdtrc", [[-1, 0, 2], [-1, 3], [-1, 0, 2, np.inf, np.nan]]),
        ("betaincc", [[-1, 2, np.inf], [3, np.nan], [-1, 0, 0.3, 1, 2]]),
    ],
)
def test_poles_and_ends_are_scipys(names, axes):
    args = grid(*axes)
    for name in names.split():
        found, expected = getattr(pa.special, name)(*args), getattr(scipy.special, name)(*args)
        atol = 1e-16 * (name == "sinc")
        wrong = ~np.isclose(found, expected, rtol=1e-12, atol=atol, equal_nan=True)
        assert not wrong.any(), (name, np.stack([*args, found, expected], 1)[wrong].tolist())


def test_a_rare_event_in_many_trials_keeps_its_digits_in_float32():
    p = np.float32([1e-6])
    assert pa.special.bdtr(1, 10**6, p) == pytest.approx(scipy.special.bdtr(1, 10**6, 1e-6), 1e-5)


def test_multigammaln():
    a = np.array([1.2, 30.0])
    np.testing.assert_allclose(pa.special.multigammaln(a, 3), scipy.special.multigammaln(a, 3))
    assert np.isnan(pa.special.multigammaln(0.7, 3))
    with pytest.raises(pa.PortarrError, match="d must be an int"):
        pa.special.multigammaln(a, 0)


def test_an_end_of_the_domain_spoils_no_gradient():
    def total(rate):
        return pa.namespace(rate).sum(pa.special.gdtr(rate, 0.5, [0, 1, np.inf]))

    assert pa.value_and_grad(total)(np.array(2.0))[1] == pytest.approx(
        np.exp(-2) / np.sqrt(2 * np.pi)
    )
    assert pa.value_and_grad(lambda r: pa.special.huber(1.5, r))(np.array(np.inf))[1] == 1.5


@pytest.mark.parametrize("device", ["numpy", "jax:cpu:0"])
@pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])
def test_huge_angles_in_degrees(device, run):
    x = np.float32([1e12, -3e9, 2e6 + 0.5, 7e30])
    exact = np.radians([int(2 * float(angle)) % 720 / 2 for angle in x])
    found = run(lambda x: (pa.special.sindg(x), pa.special.cosdg(x)))(pa.to_device(x, device))
    assert np.allclose(found, [np.sin(exact), np.cos(exact)], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("exprel", [91.0]),
        ("pseudo_huber", [1e30, 1e10]),
        ("pseudo_huber", [0.5, 3e38]),
        ("boxcox", [9.0, 41.0]),
        ("boxcox1p", [8.0, 41.0]),
        ("inv_boxcox", [1e38, 40.0]),
        ("inv_boxcox1p", [-1e38, -40.0]),
    ],
)
def test_float32_overflows_only_where_the_result_does(name, args):
    found = getattr(pa.special, name)(*(np.array([x], np.float32) for x in args))
    np.testing.assert_allclose(found, getattr(scipy.special, name)(*args), rtol=2e-5)
