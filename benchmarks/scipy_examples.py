"""One small call for each of SciPy's array-API functions, by its name under `scipy`.

A call's NumPy arrays are the arguments that a transformation follows. The rest are constants.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import scipy.optimize.elementwise
from scipy.spatial.transform import RigidTransform, Rotation


@dataclass(frozen=True)
class Example:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [x for x in self.args if isinstance(x, np.ndarray)]

    def __call__(self, arrays: list[Any]) -> Any:
        given = iter(arrays)
        args = [next(given) if isinstance(x, np.ndarray) else x for x in self.args]
        return self.function(*args, **self.options)


EXAMPLES: dict[str, Example] = {}


def _add(module: str, names: str, *args: Any, **options: Any) -> None:
    for name in names.split():
        function = operator.attrgetter(f"{module}.{name}")(scipy)
        EXAMPLES[f"{module}.{name}"] = Example(function, args, options)


def _write(name: str, function: Callable[..., Any], *args: Any) -> None:
    EXAMPLES[name] = Example(function, args)


_rng = np.random.default_rng(0)
X, Y, Z = _rng.normal(size=(3, 24))
A, B, C = _rng.uniform(1.1, 3, size=(3, 24))
P = _rng.uniform(0.1, 0.9, size=24)
COUNTS = _rng.integers(1, 5, size=24)
GRID = np.cumsum(P)
M, N = _rng.normal(size=(2, 6, 4))
U, V = _rng.normal(size=(2, 6, 3))


def _special() -> None:
    add = partial(_add, "special")
    add("cbrt cosdg cosm1 cotdg erf erfc erfcx exp10 exp2 expit exprel i0 i0e i1 i1e j0 j1", X)
    add("log_ndtr ndtr sinc sindg tandg logsumexp softmax log_softmax", X)
    add("entr exp1 expi gamma gammaln gammasgn k0 k0e k1 k1e loggamma psi rgamma spence", A)
    add("digamma y0 y1 zetac", A)
    add("ellipk ellipkm1 erfinv logit ndtri", P)
    add("betaln binom boxcox boxcox1p chdtr chdtrc gammainc gammaincc huber inv_boxcox", A, B)
    add("inv_boxcox1p kl_div poch pseudo_huber rel_entr stdtr xlog1py xlogy zeta", A, B)
    add("chdtri gammainccinv gammaincinv stdtrit", A, P)
    add("betainc betaincc betaincinv fdtr fdtrc fdtri gdtr gdtrc hyp1f1 radian", A, B, P)
    add("expn pdtr pdtrc pdtri polygamma yn", COUNTS, P)
    add("bdtr bdtrc bdtri lpmv nbdtr nbdtrc nbdtri", COUNTS, COUNTS + 3, P)
    add("multigammaln", A, 2)


def _stats() -> None:
    add = partial(_add, "stats")
    add("circmean circstd circvar describe differential_entropy iqr jarque_bera kurtosis", X)
    add("kurtosistest lmoment median_abs_deviation mode normaltest rankdata sem sigmaclip", X)
    add("skew skewtest kstat kstatvar wilcoxon zscore", X)
    add("chisquare entropy gmean gstd gzscore hmean power_divergence variation", A)
    add("combine_pvalues false_discovery_control", P)
    add("tmean tsem tstd tvar", X, (-1, 1))
    add("tmax tmin trim_mean ttest_1samp", X, 0.2)
    add("moment pmean", A, 3)
    add("quantile", X, P[:3])
    add("directional_stats", U)
    add("boxcox_llf yeojohnson_llf", 0.5, A)
    add("ansari brunnermunzel chatterjeexi cramervonmises_2samp epps_singleton_2samp", X, Y)
    add("mannwhitneyu mood pearsonr spearmanrho ttest_ind ttest_rel zmap", X, Y)
    add("alexandergovern bartlett f_oneway fligner friedmanchisquare kruskal levene", X, Y, Z)
    add("ttest_ind_from_stats", X, A, COUNTS + 5, Y, B, COUNTS + 7)
    add("cramervonmises ks_1samp", X, scipy.special.ndtr)

    def mean(x: Any, axis: int) -> Any:
        return scipy.stats.tmean(x, axis=axis)

    def bootstrap(x: Any) -> Any:
        return scipy.stats.bootstrap((x,), mean, n_resamples=50, method="basic", rng=0)

    _write("stats.bootstrap", lambda x: bootstrap(x).standard_error, X)
    test = partial(scipy.stats.permutation_test, statistic=mean, permutation_type="samples")
    _write("stats.permutation_test", lambda x: test((x,)), X[:5])


def _fft() -> None:
    add = partial(_add, "fft")
    add("dct dst fft fftshift hfft idct idst ifft ifftshift ihfft irfft rfft", X)
    add("dctn dstn fft2 fftn hfft2 hfftn idctn idstn ifft2 ifftn ihfft2 ihfftn", M)
    add("irfft2 irfftn rfft2 rfftn", M)
    add("fht ifht", X, 0.1, 0.5)


def _signal() -> None:
    add = partial(_add, "signal")
    b, a = np.array([0.2, 0.4, 0.3]), np.array([1.1, -0.4, 0.2])
    zeros, poles = np.array([-0.5, -0.9]), np.array([-0.3, -0.7])
    sections = np.array([[0.2, 0.4, 0.3, 1, -0.4, 0.2]])
    add("choose_conv_method convolve correlate deconvolve fftconvolve oaconvolve", X, a)
    add("convolve2d correlate2d", M, N[:2, :2])
    add("cspline1d detrend envelope hilbert medfilt qspline1d wiener", X)
    add("hilbert2 medfilt2d", M)
    add("gauss_spline", X, 3)
    add("resample", X, 12)
    add("resample_poly", X, 2, 3)
    add("savgol_filter", X, 5, 2)
    add("upfirdn", b, X)
    add("vectorstrength", X, 2.0)
    add("filtfilt lfilter", b, a, X)
    add("bilinear lfilter_zi lp2bp lp2bs lp2hp lp2lp normalize tf2sos tf2zpk", b, a)
    add("freqs freqz lfiltic", b, a, P[:2])
    add("lp2hp_zpk lp2lp_zpk zpk2sos zpk2tf", zeros, poles, 2.0)
    # Scaled, so that no square root is taken on its branch cut.
    add("lp2bp_zpk", 10 * zeros, 10 * poles, 2.0)
    add("lp2bs_zpk", zeros / 10, poles / 10, 2.0)
    add("bilinear_zpk", zeros, poles, 2.0, 4.0)
    add("freqs_zpk freqz_zpk", zeros, poles, 2.0, P)
    add("freqz_sos sosfilt sosfiltfilt sosfreqz", sections, X)
    add("sos2tf sos2zpk sosfilt_zi", sections)
    add("abcd_normalize", M[:2, :2], M[:2, 2:], N[:2, :2], N[:2, 2:])
    add("bessel butter", 2, np.array(0.3))
    add("cheby1 cheby2", 2, 5, np.array(0.3))
    add("firwin", 5, np.array([0.3]))
    add("iirfilter", 2, np.array([0.2, 0.4]))
    add("ellip", 2, 1, 20, np.array(0.3))
    add("buttord cheb1ord cheb2ord ellipord iirdesign", np.array(0.2), np.array(0.3), 1, 20)
    add("firls firwin2", 5, np.array([0, 0.3, 0.5, 1]), np.array([1, 0.9, 0.1, 0]))
    add("cspline1d_eval qspline1d_eval", X, A)
    add("minimum_phase", scipy.signal.firwin(7, 0.3))
    add("cspline2d spline_filter", np.outer(A, B))
    add("order_filter", M, np.ones((3, 3), int), 2)
    _write("signal.group_delay", lambda b, a: scipy.signal.group_delay((b, a), 8), b, a)
    _add("signal.windows", "general_cosine", 8, b)


def _ndimage() -> None:
    add = partial(_add, "ndimage")
    add("center_of_mass laplace maximum mean median minimum prewitt sobel spline_filter", M)
    add("spline_filter1d standard_deviation sum sum_labels variance", M)
    add("black_tophat gaussian_filter gaussian_filter1d gaussian_gradient_magnitude", M, 2)
    add("gaussian_laplace grey_closing grey_dilation grey_erosion grey_opening white_tophat", M, 2)
    add("maximum_filter maximum_filter1d median_filter minimum_filter minimum_filter1d", M, 2)
    add("fourier_ellipsoid fourier_gaussian fourier_shift fourier_uniform rotate shift zoom", M, 2)
    add("morphological_gradient morphological_laplace uniform_filter uniform_filter1d", M, 2)
    add("convolve convolve1d correlate correlate1d", X, Y[:3])
    add("binary_closing binary_dilation binary_erosion binary_fill_holes binary_opening", M > 0)
    add("binary_hit_or_miss binary_propagation distance_transform_bf label", M > 0)
    add("distance_transform_cdt distance_transform_edt", M > 0)
    add("extrema maximum_position minimum_position", M)
    add("percentile_filter rank_filter", M, 2, 2)
    add("affine_transform", M, N[:2, :2])
    add("histogram", M, -1, 1, 4)
    add("vectorized_filter", M, scipy.stats.tmean, size=2)
    add("map_coordinates", M, 3 * P.reshape(2, 12), order=1)


def _cluster() -> None:
    _add("cluster.vq", "whiten", M)
    _add("cluster.vq", "kmeans kmeans2 vq", M, M[:2] + 0.1)
    add = partial(_add, "cluster.hierarchy")
    tree = scipy.cluster.hierarchy.linkage(M)
    statistics = scipy.cluster.hierarchy.inconsistent(tree)
    add("average centroid complete linkage median single ward weighted", A[:15])
    add("cophenet inconsistent is_monotonic is_valid_linkage leaves_list maxdists", tree)
    add("num_obs_linkage to_mlab_linkage", tree)
    add("from_mlab_linkage", scipy.cluster.hierarchy.to_mlab_linkage(tree))
    add("correspond optimal_leaf_ordering", tree, A[:15])
    add("is_valid_im", statistics)
    add("is_isomorphic", COUNTS, COUNTS + 1)
    add("maxinconsts", tree, statistics)
    add("maxRstat", tree, statistics, 1)
    add("fcluster", tree, 1.0)
    add("fclusterdata", M, 1.0)


def _rotations() -> None:
    def write(name: str, function: Callable[..., Any], *args: Any) -> None:
        _write(f"spatial.transform.Rotation.{name}", function, *args)

    def method(name: str, *args: Any) -> None:
        write(name, lambda q, *rest: getattr(Rotation.from_quat(q), name)(*rest), M, *args)

    for name in ("as_quat", "as_matrix", "as_rotvec", "as_mrp", "inv", "magnitude", "mean"):
        method(name)
    method("as_euler", "xyz")
    method("as_davenport", np.eye(3), "extrinsic")
    method("apply", U)
    method("__pow__", 0.3)
    method("__getitem__", 2)
    rotation = Rotation.from_quat
    write("from_quat", rotation, M)
    write("from_matrix", Rotation.from_matrix, rotation(M).as_matrix() + 0.1 * U[:, None])
    write("from_rotvec", Rotation.from_rotvec, U)
    write("from_mrp", Rotation.from_mrp, U)
    write("from_euler", Rotation.from_euler, "xyz", U)
    write("from_davenport", Rotation.from_davenport, np.eye(3), "extrinsic", U)
    write("align_vectors", Rotation.align_vectors, U, V)
    write("__iter__", lambda q: list(rotation(q)), M[:2])
    write("__mul__", lambda p, q: rotation(p) * rotation(q), M, N)
    write("approx_equal", lambda p, q: rotation(p).approx_equal(rotation(q)), M, N)
    write("reduce", lambda p, q: rotation(p).reduce(rotation(q), rotation(-q)), M, N)
    write("concatenate", lambda p, q: Rotation.concatenate([rotation(p), rotation(q)]), M, N)


def _rigid_transforms() -> None:
    def write(name: str, function: Callable[..., Any], *args: Any) -> None:
        _write(f"spatial.transform.RigidTransform.{name}", function, *args)

    def rigid(q: Any, shift: Any) -> Any:
        return RigidTransform.from_components(shift, Rotation.from_quat(q))

    def method(name: str, *args: Any) -> None:
        write(name, lambda q, shift, *rest: getattr(rigid(q, shift), name)(*rest), M, U, *args)

    for name in ("as_matrix", "as_components", "as_exp_coords", "as_dual_quat", "inv", "mean"):
        method(name)
    method("apply", V)
    method("__pow__", 0.3)
    method("__getitem__", 2)
    write("from_components", rigid, M, U)
    write("from_matrix", RigidTransform.from_matrix, rigid(M, U).as_matrix())
    write("from_rotation", lambda q: RigidTransform.from_rotation(Rotation.from_quat(q)), M)
    write("from_translation", RigidTransform.from_translation, U)
    write("from_exp_coords", RigidTransform.from_exp_coords, np.hstack([U, V]))
    write("from_dual_quat", RigidTransform.from_dual_quat, np.hstack([M, N]))
    write("__iter__", lambda q, shift: list(rigid(q, shift)), M[:2], U[:2])
    write("__mul__", lambda q, u, v: rigid(q, u) * rigid(q, v), M, U, V)
    write("concatenate", lambda q, u: RigidTransform.concatenate([rigid(q, u)] * 2), M, U)


def _calculus() -> None:
    _add("integrate", "cumulative_trapezoid trapezoid", X, GRID)
    _add("integrate", "cumulative_simpson romb", X[:17])
    _add("optimize", "rosen rosen_der rosen_hess", X)
    _add("optimize", "rosen_hess_prod", X, Y)
    elementwise = scipy.optimize.elementwise

    def cubic(x: Any, a: Any) -> Any:
        return x**3 - a * x - 1

    def solver(name: str, solve: Callable[..., Any], result: str, *start: Any) -> None:
        _write(name, lambda a: getattr(solve(cubic, *start, args=(a,)), result), A[:3])

    solver("differentiate.derivative", scipy.differentiate.derivative, "df", 1.0)
    solver("integrate.tanhsinh", scipy.integrate.tanhsinh, "integral", 0.0, 1.0)
    solver("optimize.elementwise.find_root", elementwise.find_root, "x", (0.0, 3.0))
    solver("optimize.elementwise.find_minimum", elementwise.find_minimum, "f_x", (0.0, 0.8, 3.0))
    solver("optimize.elementwise.bracket_root", elementwise.bracket_root, "f_bracket", 0.0)
    solver("optimize.elementwise.bracket_minimum", elementwise.bracket_minimum, "f_bracket", 0.5)


def _interpolation() -> None:
    def write(name: str, *args: Any) -> None:
        make = getattr(scipy.interpolate, name)
        _write(f"interpolate.{name}", lambda at, *data: make(*data)(at), *args)

    for name in ("Akima1DInterpolator", "CubicSpline", "PchipInterpolator", "make_interp_spline"):
        write(name, A, GRID, X)
    write("CubicHermiteSpline", A, GRID, X, Y)
    write("BSpline", A + 2, GRID, X[:20], 3)
    write("PPoly", A, M, GRID[:5])
    write("BPoly", A, M, GRID[:5])
    write("make_smoothing_spline", A, GRID, X)
    write("make_splrep", A, GRID, X)
    write("RBFInterpolator", V, U, X[:6])


def _others() -> None:
    _add("constants", "lambda2nu nu2lambda", A)
    _add("constants", "convert_temperature", X, "Celsius", "Fahrenheit")
    _add("linalg", "block_diag orthogonal_procrustes", M, N)
    _add("linalg", "fiedler", X)


_special()
_stats()
_fft()
_signal()
_ndimage()
_cluster()
_rotations()
_rigid_transforms()
_calculus()
_interpolation()
_others()
