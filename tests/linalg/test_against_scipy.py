"""Values beside SciPy's, on hard and odd input, and the errors for input that has no answer."""

import itertools

import numpy as np
import pytest
import scipy.linalg

import portarr as pa
from portarr import linalg
from portarr_conformance import assert_close

DEVICES = ["numpy", "torch:cpu", "jax:cpu:0", "mlx"]
both_fields = pytest.mark.parametrize("field", [float, complex])


def normal(*shape, field=float):
    real, imaginary = np.random.default_rng(sum(shape)).normal(size=(2, *shape))
    return real + 1j * imaginary if field is complex else real


def conditioned(rows, columns, condition):
    u, _, vh = np.linalg.svd(normal(rows, columns), full_matrices=False)
    return u * np.geomspace(1, 1 / condition, min(rows, columns)) @ vh


def assert_near(found, expected, tolerance=1e-12):
    assert_close(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@both_fields
@pytest.mark.parametrize("size", [1, 5, 70])
def test_triangular_solves_read_one_triangle(field, size):
    a, b = normal(2, 1, size, size, field=field) / size + np.eye(size), normal(3, size, 2)
    for lower, transpose, unit in itertools.product([False, True], repeat=3):
        expected = scipy.linalg.solve_triangular(a, b, int(transpose), lower, unit)
        unread = np.tri(size, k=unit - 1, dtype=bool)
        spoilt = np.where(unread.T if lower else unread, np.nan, a)
        options = {"lower": lower, "transpose": transpose, "unit_diagonal": unit}
        assert_near(linalg.solve_triangular(spoilt, b, **options), expected)
    assert_near(linalg.cho_solve(a, b), scipy.linalg.cho_solve((a, True), b))


def test_an_ill_conditioned_triangle_is_solved_without_exchanging_rows():
    """Substitution has a small residual in every row, however the rows are scaled."""
    a = np.tril(normal(70, 70)) * np.geomspace(1e-12, 1e12, 70)[:, None]
    x = linalg.solve_triangular(a, b := normal(70), lower=True)
    assert (abs(a @ x - b) <= 1e-14 * (abs(a) @ abs(x))).all()


@both_fields
@pytest.mark.parametrize("shape", [(1, 1), (70, 70), (2, 3, 7, 4), (4, 7), (5, 1), (1, 5)])
def test_lu_has_lapacks_pivots(field, shape):
    a = normal(*shape, field=field)
    for matrix in (a, a * (np.arange(shape[-1]) % 3 != 1), 0 * a):
        assert_close(linalg.lu(matrix), scipy.linalg.lu(matrix))


@both_fields
@pytest.mark.parametrize("shape", [(7, 4), (4, 7), (40, 40)])
def test_lstsq_has_the_least_norm(field, shape):
    a, b = normal(*shape, field=field), normal(shape[0], 3)
    for matrix in (a, a[:, :2] @ a[:2], 0 * a):
        assert_near(linalg.lstsq(matrix, b), scipy.linalg.lstsq(matrix, b, cond=1e-12)[0], 1e-11)


def test_lstsq_leaves_a_small_residual_when_ill_conditioned():
    a = conditioned(30, 10, 1e12)
    assert_near(a @ linalg.lstsq(a, b := a @ normal(10)), b, 1e-14)


def test_lstsq_keeps_the_rank_of_many_rows_in_float32():
    a = np.float32(normal(100_000, 2) * [1, 0.005])
    assert_near(linalg.lstsq(a, a @ np.float32([1, 2])), np.float64([1, 2]), 1e-4)


@both_fields
def test_expm_scales_each_matrix_of_a_batch(field):
    a = normal(6, 5, 5, field=field) * np.float64([0, 1e-9, 0.3, 1, 5, 40])[:, None, None]
    for found, expected in zip(linalg.expm(a), scipy.linalg.expm(a), strict=True):
        assert_near(found, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), ("float32", 1e-4)])
@pytest.mark.parametrize(
    "a", [[[1, 1e12], [0, -1]], [[-1e9, 1], [0, -1]], [[-60, 1], [0, -61]], [[-49, 24], [-64, 31]]]
)
def test_expm_of_stiff_and_far_from_normal_matrices(a, dtype, tolerance):
    expected = scipy.linalg.expm(np.float64(a))
    assert_close(linalg.expm(np.array(a, dtype)), expected, rtol=10 * tolerance, atol=1e-40)


@both_fields
def test_eigh_apply_gives_matrix_functions(field):
    root = normal(2, 5, 5, field=field)
    a = root @ root.conj().mT
    assert_near(linalg.eigh_apply(np.sqrt, a), scipy.linalg.sqrtm(a))
    assert_near(linalg.eigh_apply(lambda w: np.exp(1j * w), a), scipy.linalg.expm(1j * a))


def everything(a, b):
    xp = pa.namespace(a)
    gram = xp.matmul(a, xp.conj(xp.matrix_transpose(a)))
    return {
        "solve_triangular": linalg.solve_triangular(a, b, transpose=True),
        "cho_solve": linalg.cho_solve(a, b),
        "cholesky": linalg.cholesky(xp.triu(gram), upper=True),
        "lu": linalg.lu(xp.flip(a, axis=-2)),
        "lstsq": linalg.lstsq(xp.concat([a, a], axis=-1), b),
        "expm": linalg.expm(2 * a),
        "eigh_apply": linalg.eigh_apply(xp.sqrt, gram),
    }


@pytest.mark.parametrize("device", DEVICES)
def test_one_answer_for_complex_input_when_compiled_and_mapped(device):
    a, b = normal(2, 3, 3, field=complex) / 2 + 2 * np.eye(3), normal(2, 3, 2, field=complex)
    arrays = pa.to_device([np.complex64(a), np.complex64(b)], device)
    found = pa.compile(pa.vmap(everything))(*arrays)
    assert_close(found, everything(a, b), rtol=2e-4, atol=2e-4)


def test_a_matrix_that_vmap_shares_is_not_repeated():
    a, b = normal(3, 3), normal(4, 3, 2)
    for solve in (linalg.solve_triangular, linalg.lstsq):
        mapped = pa.compile(pa.vmap(solve, in_axes=(None, 0)))
        assert_near(mapped(a, b), np.stack([solve(a, one) for one in b]))
        assert "[4, 3, 3]" not in str(mapped.program(a, b)) + str(pa.compile(solve).program(a, b))


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "mlx"])
@pytest.mark.parametrize(("batch", "size"), [(2, 0), (0, 3)])
def test_empty_matrices_and_batches(device, batch, size):
    a, b = np.zeros((batch, size, size), np.float32), np.zeros((size, 2), np.float32)
    expected = dict.fromkeys(("cholesky", "expm", "eigh_apply"), a) | {"lu": (a, a, a)}
    expected |= dict.fromkeys(("solve_triangular", "cho_solve"), a @ b)
    expected["lstsq"] = np.zeros((batch, 2 * size, 2))
    assert_close(everything(*pa.to_device([a, b], device)), expected)
    no_rows = pa.to_device(np.zeros((0, 3), np.float32), device)
    assert_close(linalg.lstsq(no_rows, no_rows), np.zeros((3, 3)))
    assert_close(linalg.lu(no_rows.T), (np.eye(3), np.zeros((3, 0)), np.zeros((0, 0))))


def test_integer_half_and_read_only_input():
    a = np.broadcast_to(np.array([[3, 1], [1, 2]])[::-1, ::-1], (2, 2, 2))
    expected = everything(np.float64(a), np.float64(a))
    assert_close(everything(a, a), expected, check_dtype=True)
    halves = everything(np.float16(a), np.float16(a))
    assert {y.dtype.name for y in pa.leaves(halves)} == {"float16"}
    assert_close(halves, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_what_has_no_answer_raises_one_error_or_is_nan(device):
    hosts = np.float32([[[1, 0], [2, 0]], [[1, 0], [np.nan, 1]], [[1e20, 0], [0, 1]]])
    singular, broken, huge = pa.to_device([*hosts], device)
    for call, words in [
        (lambda: linalg.solve_triangular(singular, huge, lower=True), "singular"),
        (lambda: linalg.cho_solve(singular, huge), "singular"),
        (lambda: linalg.cholesky(singular), "not positive definite"),
        (lambda: linalg.cholesky(broken), "not positive definite"),
        (lambda: linalg.expm(huge), "scale it down"),
    ]:
        with pytest.raises(np.linalg.LinAlgError, match=words) as caught:
            call()
        assert caught.type is linalg.LinAlgError
    found = linalg.expm(broken), linalg.lstsq(broken, huge), linalg.eigh_apply(abs, broken)
    assert_close(found, (np.full((2, 2), np.nan),) * 3)


def test_failures_are_found_anywhere_in_a_batch():
    signs = np.where(normal(3, 7, 1, 1) > 0.5, -1, 1)
    expected = np.where(signs < 0, np.nan, 2 * np.eye(2))
    assert_close(linalg.cholesky(4 * signs * np.eye(2), check=False), expected)


def test_dask_works_a_chunk_at_a_time():
    a, b = normal(2, 7, 7) / 7 + np.eye(7), normal(7, 2)
    chunked = pa.to_device(a, "dask").rechunk((1, 3, 2)), pa.to_device(b, "dask").rechunk(4)
    found = everything(*chunked)
    assert found["cholesky"].numblocks[-1] > 1
    assert_close(found, everything(a, b))


def test_the_standards_functions_follow_their_arguments():
    a = pa.to_device(np.float32([[2, 0], [0, 4]]), "mlx")
    assert_close(linalg.vector_norm(linalg.solve(a, a[1]), ord=1), 1)
    assert_close(pa.value_and_grad(linalg.det)(np.diag([2.0, 4.0]))[1], np.diag([4, 2]))
    listed = {name for name in vars(pa.namespace(a).linalg) if name in np.linalg.__all__}
    assert listed - {"norm"} <= {*linalg.__all__}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a: linalg.expm(a[0]), pa.ArgumentError, r"a must have shape \(..., n, n\)"),
        (lambda a: linalg.cho_solve(a[:1], a), pa.ArgumentError, "factor must have shape"),
        (lambda a: linalg.lstsq(a, a[:1]), pa.ArgumentError, r"b must have shape \(2,\)"),
        (lambda a: linalg.lstsq(a, a[0, 0, ...]), pa.ArgumentError, "b must have shape"),
        (lambda a: linalg.lu(a.tolist()), pa.ArgumentTypeError, "lu: a"),
        (lambda a: linalg.solve_triangular(a, a, transpose="C"), pa.ArgumentTypeError, "transpose"),
        (lambda a: linalg.eigh_apply(a, a), pa.ArgumentTypeError, "f must be a function"),
        (lambda a: linalg.eigh_apply(np.sum, a), pa.ArgumentError, "elementwise"),
        (lambda a: linalg.lstsq(a, pa.to_device(a, "torch")), pa.DeviceError, "to_device"),
    ],
)
def test_wrong_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(np.eye(2))
