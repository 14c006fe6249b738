"""What a type checker and an editor know of `portarr.namespace(x)`: the array API standard.

The signatures are those of the stand-ins' namespace, in `portarr/standard/`.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Protocol, SupportsIndex, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

A = TypeVar("A")
A_co = TypeVar("A_co", covariant=True)

Operand: TypeAlias = object
"""An array or a number. No narrower type holds every library's, and a user's type variable too."""
Dtype: TypeAlias = Any
Int: TypeAlias = SupportsIndex
Axes: TypeAlias = Int | Sequence[Int]
Shape: TypeAlias = Int | Sequence[Int]

# What `namespace` is given


class Shaped(Protocol):
    @property
    def shape(self) -> object: ...


class Detachable(Protocol[A_co]):
    """An array that may be of a class for parameters, which the results of functions are not."""

    def detach(self) -> A_co: ...


Plain: TypeAlias = complex | np.generic | Sequence["Plain"] | None
OfNumPy = TypeVar("OfNumPy", bound=NDArray[Any])
"""A NumPy array. Its type names a shape and a dtype, which a function's result may not keep."""
WithShape = TypeVar("WithShape", bound=Shaped)
Convertible = TypeVar("Convertible", bound=ArrayLike)
"""Anything that NumPy can convert: any library's array, or a list."""

# Results


class Eigen(NamedTuple, Generic[A_co]):
    eigenvalues: A_co
    eigenvectors: A_co


class QR(NamedTuple, Generic[A_co]):
    Q: A_co
    R: A_co


class Slogdet(NamedTuple, Generic[A_co]):
    sign: A_co
    logabsdet: A_co


class SVD(NamedTuple, Generic[A_co]):
    U: A_co
    S: A_co
    Vh: A_co


class UniqueAll(NamedTuple, Generic[A_co]):
    values: A_co
    indices: A_co
    inverse_indices: A_co
    counts: A_co


class UniqueCounts(NamedTuple, Generic[A_co]):
    values: A_co
    counts: A_co


class UniqueInverse(NamedTuple, Generic[A_co]):
    values: A_co
    inverse_indices: A_co


class FloatLimits(Protocol):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: Dtype


class IntegerLimits(Protocol):
    bits: int
    max: int
    min: int
    dtype: Dtype


class Inspection(Protocol):
    def capabilities(self) -> dict[str, Any]: ...
    def default_device(self) -> Any: ...
    def devices(self) -> Sequence[Any]: ...
    def default_dtypes(self, *, device: object = None) -> dict[str, Dtype]: ...
    def dtypes(
        self, *, device: object = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, Dtype]: ...


# Signatures that several functions share


class Unary(Protocol[A_co]):
    def __call__(self, x: Operand, /) -> A_co: ...


class Binary(Protocol[A_co]):
    def __call__(self, x1: Operand, x2: Operand, /) -> A_co: ...


class Reduction(Protocol[A_co]):
    def __call__(
        self, x: Operand, /, axis: Axes | None = None, *, keepdims: bool = False
    ) -> A_co: ...


class Accumulation(Protocol[A_co]):
    def __call__(
        self,
        x: Operand,
        /,
        axis: Axes | None = None,
        dtype: Dtype = None,
        *,
        keepdims: bool = False,
    ) -> A_co: ...


class Spread(Protocol[A_co]):
    def __call__(
        self,
        x: Operand,
        /,
        axis: Axes | None = None,
        *,
        correction: float = 0.0,
        keepdims: bool = False,
    ) -> A_co: ...


class Running(Protocol[A_co]):
    def __call__(
        self,
        x: Operand,
        /,
        *,
        axis: Int | None = None,
        dtype: Dtype = None,
        include_initial: bool = False,
    ) -> A_co: ...


class Search(Protocol[A_co]):
    def __call__(
        self, x: Operand, /, axis: Int | None = None, *, keepdims: bool = False
    ) -> A_co: ...


class Sort(Protocol[A_co]):
    def __call__(
        self,
        x: Operand,
        /,
        axis: Int | None = -1,
        *,
        descending: bool = False,
        stable: bool | None = True,
    ) -> A_co: ...


class OfShape(Protocol[A_co]):
    def __call__(self, shape: Shape, dtype: Dtype = None, *, device: object = None) -> A_co: ...


class Like(Protocol[A_co]):
    def __call__(self, x: Operand, /, dtype: Dtype = None, *, device: object = None) -> A_co: ...


class Triangle(Protocol[A_co]):
    def __call__(self, x: Operand, /, k: Int = 0) -> A_co: ...


class VectorProduct(Protocol[A_co]):
    def __call__(self, x1: Operand, x2: Operand, /, *, axis: Int = -1) -> A_co: ...


class Tensordot(Protocol[A_co]):
    def __call__(self, x1: Operand, x2: Operand, /, axes: Int | Sequence[Axes] = 2) -> A_co: ...


class Transform(Protocol[A_co]):
    def __call__(
        self, x: Operand, /, n: Int | None = None, axis: Int = -1, norm: str = "backward"
    ) -> A_co: ...


class TransformOfAxes(Protocol[A_co]):
    def __call__(
        self,
        x: Operand,
        /,
        s: Sequence[Int] | None = None,
        axes: Sequence[Int] | None = None,
        norm: str = "backward",
    ) -> A_co: ...


class Frequencies(Protocol[A_co]):
    def __call__(
        self, n: Int, /, d: float = 1.0, *, dtype: Dtype = None, device: object = None
    ) -> A_co: ...


# Namespaces


class Linalg(Protocol[A]):
    """`xp.linalg`."""

    det: Unary[A]
    eigvals: Unary[A]
    eigvalsh: Unary[A]
    inv: Unary[A]
    matrix_transpose: Unary[A]
    svdvals: Unary[A]
    matmul: Binary[A]
    outer: Binary[A]
    solve: Binary[A]
    cross: VectorProduct[A]
    vecdot: VectorProduct[A]
    tensordot: Tensordot[A]

    def cholesky(self, x: Operand, /, *, upper: bool = False) -> A: ...
    def diagonal(self, x: Operand, /, *, offset: Int = 0) -> A: ...
    def eig(self, x: Operand, /) -> Eigen[A]: ...
    def eigh(self, x: Operand, /) -> Eigen[A]: ...
    def matrix_norm(
        self, x: Operand, /, *, keepdims: bool = False, ord: float | str | None = "fro"
    ) -> A: ...
    def matrix_power(self, x: Operand, n: Int, /) -> A: ...
    def matrix_rank(self, x: Operand, /, *, rtol: Operand = None) -> A: ...
    def pinv(self, x: Operand, /, *, rtol: Operand = None) -> A: ...
    def qr(self, x: Operand, /, *, mode: str = "reduced") -> QR[A]: ...
    def slogdet(self, x: Operand, /) -> Slogdet[A]: ...
    def svd(self, x: Operand, /, *, full_matrices: bool = True) -> SVD[A]: ...
    def trace(self, x: Operand, /, *, offset: Int = 0, dtype: Dtype = None) -> A: ...
    def vector_norm(
        self, x: Operand, /, *, axis: Axes | None = None, keepdims: bool = False, ord: float = 2
    ) -> A: ...


class Fft(Protocol[A]):
    """`xp.fft`."""

    fft: Transform[A]
    ifft: Transform[A]
    rfft: Transform[A]
    irfft: Transform[A]
    hfft: Transform[A]
    ihfft: Transform[A]
    fftn: TransformOfAxes[A]
    ifftn: TransformOfAxes[A]
    rfftn: TransformOfAxes[A]
    irfftn: TransformOfAxes[A]
    fftfreq: Frequencies[A]
    rfftfreq: Frequencies[A]

    def fftshift(self, x: Operand, /, axes: Axes | None = None) -> A: ...
    def ifftshift(self, x: Operand, /, axes: Axes | None = None) -> A: ...


class Special(Protocol[A_co]):
    """`xp.special`, which has the functions of `portarr.special`."""

    def bdtr(self, k: Operand, n: Operand, p: Operand) -> A_co: ...
    def bdtrc(self, k: Operand, n: Operand, p: Operand) -> A_co: ...
    def beta(self, a: Operand, b: Operand) -> A_co: ...
    def betainc(self, a: Operand, b: Operand, x: Operand) -> A_co: ...
    def betaincc(self, a: Operand, b: Operand, x: Operand) -> A_co: ...
    def betaln(self, a: Operand, b: Operand) -> A_co: ...
    def boxcox(self, x: Operand, lmbda: Operand) -> A_co: ...
    def boxcox1p(self, x: Operand, lmbda: Operand) -> A_co: ...
    def cbrt(self, x: Operand) -> A_co: ...
    def chdtr(self, v: Operand, x: Operand) -> A_co: ...
    def chdtrc(self, v: Operand, x: Operand) -> A_co: ...
    def cosdg(self, x: Operand) -> A_co: ...
    def cosm1(self, x: Operand) -> A_co: ...
    def cotdg(self, x: Operand) -> A_co: ...
    def digamma(self, x: Operand) -> A_co: ...
    def ellipk(self, m: Operand) -> A_co: ...
    def ellipkm1(self, p: Operand) -> A_co: ...
    def entr(self, x: Operand) -> A_co: ...
    def erf(self, x: Operand) -> A_co: ...
    def erfc(self, x: Operand) -> A_co: ...
    def erfcinv(self, y: Operand) -> A_co: ...
    def erfcx(self, x: Operand) -> A_co: ...
    def erfinv(self, y: Operand) -> A_co: ...
    def exp10(self, x: Operand) -> A_co: ...
    def exp2(self, x: Operand) -> A_co: ...
    def expit(self, x: Operand) -> A_co: ...
    def exprel(self, x: Operand) -> A_co: ...
    def fdtr(self, dfn: Operand, dfd: Operand, x: Operand) -> A_co: ...
    def fdtrc(self, dfn: Operand, dfd: Operand, x: Operand) -> A_co: ...
    def gamma(self, x: Operand) -> A_co: ...
    def gammainc(self, a: Operand, x: Operand) -> A_co: ...
    def gammaincc(self, a: Operand, x: Operand) -> A_co: ...
    def gammaln(self, x: Operand) -> A_co: ...
    def gammasgn(self, x: Operand) -> A_co: ...
    def gdtr(self, a: Operand, b: Operand, x: Operand) -> A_co: ...
    def gdtrc(self, a: Operand, b: Operand, x: Operand) -> A_co: ...
    def huber(self, delta: Operand, r: Operand) -> A_co: ...
    def i0(self, x: Operand) -> A_co: ...
    def i0e(self, x: Operand) -> A_co: ...
    def i1(self, x: Operand) -> A_co: ...
    def i1e(self, x: Operand) -> A_co: ...
    def inv_boxcox(self, y: Operand, lmbda: Operand) -> A_co: ...
    def inv_boxcox1p(self, y: Operand, lmbda: Operand) -> A_co: ...
    def kl_div(self, x: Operand, y: Operand) -> A_co: ...
    def log_expit(self, x: Operand) -> A_co: ...
    def log_ndtr(self, x: Operand) -> A_co: ...
    def loggamma(self, x: Operand) -> A_co: ...
    def logit(self, p: Operand) -> A_co: ...
    def multigammaln(self, a: Operand, d: int) -> A_co: ...
    def nbdtr(self, k: Operand, n: Operand, p: Operand) -> A_co: ...
    def nbdtrc(self, k: Operand, n: Operand, p: Operand) -> A_co: ...
    def ndtr(self, x: Operand) -> A_co: ...
    def ndtri(self, p: Operand) -> A_co: ...
    def pdtr(self, k: Operand, m: Operand) -> A_co: ...
    def pdtrc(self, k: Operand, m: Operand) -> A_co: ...
    def polygamma(self, n: Operand, x: Operand) -> A_co: ...
    def pseudo_huber(self, delta: Operand, r: Operand) -> A_co: ...
    def psi(self, x: Operand) -> A_co: ...
    def radian(self, d: Operand, m: Operand, s: Operand) -> A_co: ...
    def rel_entr(self, x: Operand, y: Operand) -> A_co: ...
    def sinc(self, x: Operand) -> A_co: ...
    def sindg(self, x: Operand) -> A_co: ...
    def stdtr(self, df: Operand, t: Operand) -> A_co: ...
    def tandg(self, x: Operand) -> A_co: ...
    def xlog1py(self, x: Operand, y: Operand) -> A_co: ...
    def xlogy(self, x: Operand, y: Operand) -> A_co: ...


class Dtypes(Protocol):
    """The dtypes. They have a class of their own, since one hides Python's `bool`."""

    bool: Dtype
    int8: Dtype
    int16: Dtype
    int32: Dtype
    int64: Dtype
    uint8: Dtype
    uint16: Dtype
    uint32: Dtype
    uint64: Dtype
    bfloat16: Dtype
    float16: Dtype
    float32: Dtype
    float64: Dtype
    complex64: Dtype
    complex128: Dtype


class Namespace(Dtypes, Protocol[A]):
    """What `portarr.namespace` gives, for arrays of the type `A`."""

    __array_api_version__: str
    e: float
    inf: float
    nan: float
    pi: float
    newaxis: None
    linalg: Linalg[A]
    fft: Fft[A]
    special: Special[A]
    empty: OfShape[A]
    ones: OfShape[A]
    zeros: OfShape[A]
    empty_like: Like[A]
    ones_like: Like[A]
    zeros_like: Like[A]
    abs: Unary[A]
    acos: Unary[A]
    acosh: Unary[A]
    asin: Unary[A]
    asinh: Unary[A]
    atan: Unary[A]
    atanh: Unary[A]
    bitwise_invert: Unary[A]
    ceil: Unary[A]
    conj: Unary[A]
    cos: Unary[A]
    cosh: Unary[A]
    exp: Unary[A]
    expm1: Unary[A]
    floor: Unary[A]
    imag: Unary[A]
    isfinite: Unary[A]
    isinf: Unary[A]
    isnan: Unary[A]
    log: Unary[A]
    log10: Unary[A]
    log1p: Unary[A]
    log2: Unary[A]
    logical_not: Unary[A]
    matrix_transpose: Unary[A]
    negative: Unary[A]
    positive: Unary[A]
    real: Unary[A]
    reciprocal: Unary[A]
    round: Unary[A]
    sign: Unary[A]
    signbit: Unary[A]
    sin: Unary[A]
    sinh: Unary[A]
    sqrt: Unary[A]
    square: Unary[A]
    tan: Unary[A]
    tanh: Unary[A]
    trunc: Unary[A]
    unique_values: Unary[A]

    add: Binary[A]
    atan2: Binary[A]
    bitwise_and: Binary[A]
    bitwise_left_shift: Binary[A]
    bitwise_or: Binary[A]
    bitwise_right_shift: Binary[A]
    bitwise_xor: Binary[A]
    copysign: Binary[A]
    divide: Binary[A]
    equal: Binary[A]
    floor_divide: Binary[A]
    greater: Binary[A]
    greater_equal: Binary[A]
    hypot: Binary[A]
    less: Binary[A]
    less_equal: Binary[A]
    logaddexp: Binary[A]
    logical_and: Binary[A]
    logical_or: Binary[A]
    logical_xor: Binary[A]
    matmul: Binary[A]
    maximum: Binary[A]
    minimum: Binary[A]
    multiply: Binary[A]
    nextafter: Binary[A]
    not_equal: Binary[A]
    pow: Binary[A]
    remainder: Binary[A]
    subtract: Binary[A]

    all: Reduction[A]
    any: Reduction[A]
    count_nonzero: Reduction[A]
    max: Reduction[A]
    min: Reduction[A]
    mean: Accumulation[A]
    prod: Accumulation[A]
    sum: Accumulation[A]
    std: Spread[A]
    var: Spread[A]
    cumulative_prod: Running[A]
    cumulative_sum: Running[A]
    argmax: Search[A]
    argmin: Search[A]
    argsort: Sort[A]
    sort: Sort[A]
    tril: Triangle[A]
    triu: Triangle[A]
    vecdot: VectorProduct[A]
    tensordot: Tensordot[A]

    def __array_namespace_info__(self) -> Inspection: ...
    def arange(
        self,
        start: Operand,
        /,
        stop: Operand = None,
        step: Operand = 1,
        dtype: Dtype = None,
        *,
        device: object = None,
    ) -> A: ...
    def asarray(
        self,
        obj: object,
        /,
        dtype: Dtype = None,
        *,
        copy: bool | None = None,
        device: object = None,
    ) -> A: ...
    def astype(
        self, x: Operand, dtype: Dtype, /, *, copy: bool = True, device: object = None
    ) -> A: ...
    def broadcast_arrays(self, *arrays: Operand) -> tuple[A, ...]: ...
    def broadcast_shapes(self, *shapes: Sequence[Int]) -> tuple[int, ...]: ...
    def broadcast_to(self, x: Operand, /, shape: Shape) -> A: ...
    def can_cast(self, from_: object, to: Dtype, /) -> bool: ...
    def clip(self, x: Operand, /, min: Operand = None, max: Operand = None) -> A: ...
    def concat(self, arrays: Sequence[Operand], /, axis: Int | None = 0) -> A: ...
    def diff(
        self,
        x: Operand,
        /,
        n: Int = 1,
        axis: Int = -1,
        prepend: Operand = None,
        append: Operand = None,
    ) -> A: ...
    def expand_dims(self, x: Operand, /, axis: Axes = 0) -> A: ...
    def eye(
        self,
        n_rows: Int,
        n_cols: Int | None = None,
        /,
        k: Int = 0,
        dtype: Dtype = None,
        *,
        device: object = None,
    ) -> A: ...
    def finfo(self, type: object, /) -> FloatLimits: ...
    def flip(self, x: Operand, /, axis: Axes | None = None) -> A: ...
    def from_dlpack(
        self, x: object, /, *, copy: bool | None = None, device: object = None
    ) -> A: ...
    def full(
        self, shape: Shape, fill_value: Operand, dtype: Dtype = None, *, device: object = None
    ) -> A: ...
    def full_like(
        self, x: Operand, /, fill_value: Operand, dtype: Dtype = None, *, device: object = None
    ) -> A: ...
    def iinfo(self, type: object, /) -> IntegerLimits: ...
    def isdtype(self, dtype: Dtype, kind: object) -> bool: ...
    def isin(self, x1: Operand, x2: Operand, /, *, invert: bool = False) -> A: ...
    def linspace(
        self,
        start: Operand,
        stop: Operand,
        /,
        num: Int,
        *,
        dtype: Dtype = None,
        endpoint: bool = True,
        device: object = None,
    ) -> A: ...
    def meshgrid(self, *arrays: Operand, indexing: str = "xy") -> tuple[A, ...]: ...
    def moveaxis(self, x: Operand, source: Axes, destination: Axes, /) -> A: ...
    def nonzero(self, x: Operand, /) -> tuple[A, ...]: ...
    def permute_dims(self, x: Operand, /, axes: Sequence[Int] | None = None) -> A: ...
    def repeat(self, x: Operand, repeats: Operand, /, axis: Int | None = None) -> A: ...
    def reshape(self, x: Operand, /, shape: Shape, *, copy: bool | None = None) -> A: ...
    def result_type(self, *arrays_and_dtypes: object) -> Dtype: ...
    def roll(self, x: Operand, /, shift: Axes, axis: Axes | None = None) -> A: ...
    def searchsorted(
        self, x1: Operand, x2: Operand, /, side: str = "left", sorter: Operand = None
    ) -> A: ...
    def squeeze(self, x: Operand, /, axis: Axes | None = None) -> A: ...
    def stack(self, arrays: Sequence[Operand], /, axis: Int = 0) -> A: ...
    def take(self, x: Operand, indices: Operand, /, axis: Int | None = None) -> A: ...
    def take_along_axis(self, x: Operand, indices: Operand, /, axis: Int | None = -1) -> A: ...
    def tile(self, x: Operand, repetitions: Shape, /) -> A: ...
    def unique_all(self, x: Operand, /) -> UniqueAll[A]: ...
    def unique_counts(self, x: Operand, /) -> UniqueCounts[A]: ...
    def unique_inverse(self, x: Operand, /) -> UniqueInverse[A]: ...
    def unstack(self, x: Operand, /, *, axis: Int = 0) -> tuple[A, ...]: ...
    def where(self, condition: Operand, x1: Operand, x2: Operand, /) -> A: ...
