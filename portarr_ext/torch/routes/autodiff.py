"""Gradients by torch's autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import forward_ad

from portarr import GradientError
from portarr.dispatch.autodiff import Differentiable, Differentiated, Rule, or_zeros
from portarr.dispatch.escapes import note_escape, noting
from portarr.grad import Autodiff, register_autodiff
from portarr.plugin import Array
from portarr_ext.patches import Patch
from portarr_ext.standard import FACTORISED_BY_RULE
from portarr_ext.torch import private
from portarr_ext.torch.arrays import derivative_depth
from portarr_ext.torch.namespace import OVERRULED
from portarr_ext.torch.opaque import opaque
from portarr_ext.torch.operands import inexact


@contextmanager
def _recording() -> Iterator[bool]:
    """Turn autograd on, and say whether an outer derivative is being taken.

    If one is, the results must stay differentiable, or the outer call would see zeros.
    """
    depth = derivative_depth.get()
    token = derivative_depth.set(depth + 1)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield bool(depth)
    finally:
        derivative_depth.reset(token)


def _pulled(ys: list[Array], dys: list[Array], inputs: list[Array], **options: bool) -> list[Any]:
    pairs = [(y, dy) for y, dy in zip(ys, dys, strict=True) if y.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    outputs, seeds = zip(*pairs, strict=True)
    grads = torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, **options)
    seen = {id(dy) for dy in dys if dy is not None}
    return [_unshared(g, x, seen) for g, x in zip(grads, inputs, strict=True)]


def _detached(ys: list[Array]) -> list[Array]:
    return [y.detach() if y is not None and y.requires_grad else y for y in ys]


class _Ruled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(f: Callable[..., list[Array]], rule: Rule, *arrays: Array) -> tuple[Array, ...]:
        # An input that is returned as it is could not be saved.
        return tuple(y.view_as(y) if any(y is x for x in arrays) else y for y in f(*arrays))

    @staticmethod
    def setup_context(context: Any, inputs: Any, outputs: Any) -> None:
        context.rule, context.count = inputs[1], len(outputs)
        context.set_materialize_grads(False)  # a constant's zeros times an infinite slope are NaN
        context.save_for_backward(*outputs, *inputs[2:])
        context.save_for_forward(*outputs, *inputs[2:])

    @staticmethod
    def backward(context: Any, *dys: Array) -> tuple[Array, ...]:
        needs, saved = context.needs_input_grad[2:], list(context.saved_tensors)
        wanted, ys = [i for i, need in enumerate(needs) if need], saved[: context.count]
        grads = iter(context.rule(or_zeros(dys, ys), ys, saved[context.count :], wanted))
        return None, None, *(next(grads) if need else None for need in needs)


class _RuledBothWays(_Ruled):
    """`_Ruled` with a forward mode too, which `torch.compile` refuses to trace."""

    @staticmethod
    def jvp(context: Any, *tangents: Array) -> tuple[Array, ...]:
        # torch turns forward mode off here, so an outer one would take the tangents for constants.
        with private.forward_mode():
            # Without this level's tangents, or each operation in the rule would come here in turn.
            saved = [forward_ad.unpack_dual(x).primal for x in context.saved_tensors]
            count = context.count
            return _pushed(context.rule, saved[:count], saved[count:], tangents[2:])


def _pushed(
    rule: Rule, ys: list[Array], xs: list[Array], dxs: Sequence[Array]
) -> tuple[Array, ...]:
    """A rule is linear in the results' gradients, so its own gradient runs it forwards."""
    wanted = [i for i, dx in enumerate(dxs) if dx is not None and inexact(xs[i])]
    zeros = [*map(torch.zeros_like, ys)]

    def pull(*dys: Array) -> list[Array]:
        given = iter(dys)
        return rule([next(given) if inexact(z) else z for z in zeros], ys, xs, wanted)

    found = iter(torch.func.vjp(pull, *filter(inexact, zeros))[1]([dxs[i] for i in wanted]))
    return tuple(next(found) if inexact(y) else None for y in ys)


def _is_constant(x: Array) -> bool:
    return not (x.requires_grad and torch.is_grad_enabled())


# torch itself refuses to give NumPy or DLPack a tensor that has a gradient.
_WATCH = Patch(
    torch.Tensor,
    {
        "__float__": noting("float(x), as in math.exp(x),", _is_constant),
        "__complex__": noting("complex(x)", _is_constant),
    },
)
# These have no derivative, and return a constant where others would raise. SciPy calls them.
_CONSTANT_FUNCTIONS = """airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0
    modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
    scaled_modified_bessel_k0 scaled_modified_bessel_k1"""


def _noting_its_argument(function: Callable[..., Array]) -> Callable[..., Array]:
    def noted(*args: Any, **options: Any) -> Array:
        for x in (*args, *options.values()):
            if isinstance(x, torch.Tensor) and not _is_constant(x):
                note_escape(x, f"{function.__name__}, which torch cannot differentiate,")
        return function(*args, **options)

    return noted


_WATCH_SPECIAL = Patch(
    torch.special, dict.fromkeys(_CONSTANT_FUNCTIONS.split(), _noting_its_argument)
)


class TorchAutodiff(Autodiff):
    overruled = frozenset({*OVERRULED, *FACTORISED_BY_RULE})

    def value_and_grad(self, f: Differentiable, arrays: list[Array]) -> Differentiated:
        with _recording() as nested:
            inputs = [_input(x, nested) for x in arrays]
            loss, others = f(inputs)
            grads = _pulled([loss], [None], inputs, create_graph=nested)
        return (loss, others, grads) if nested else (loss.detach(), _detached(others), grads)

    def vjp(
        self, f: Callable[[list[Array]], list[Array]], arrays: list[Array]
    ) -> tuple[list[Array], Callable[[list[Array]], list[Array]]]:
        with _recording() as nested:
            inputs = [_input(x, nested) for x in arrays]
            ys = f(inputs)

        def pull(dys: list[Array]) -> list[Array]:
            with _recording() as followed:
                grads = _pulled(ys, dys, inputs, create_graph=followed, retain_graph=True)
            return or_zeros(grads, arrays)

        return ys if nested else _detached(ys), pull

    def jvp(
        self, f: Callable[[list[Array]], list[Array]], arrays: list[Array], dxs: list[Array]
    ) -> tuple[list[Array], list[Array | None]]:
        with _recording() as nested:  # so that `f` takes routes that can be differentiated twice
            ys, dys = super().jvp(f, arrays, dxs)
        return (ys, dys) if nested else (_detached(ys), _detached(dys))

    def with_rule(self, f: Callable[..., list[Array]], rule: Rule, arrays: list[Array]) -> Any:
        ruled = _Ruled if torch.compiler.is_compiling() else _RuledBothWays
        return ruled.apply(f, rule, *arrays) if opaque(*arrays) else None

    @contextmanager
    def noting_escapes(self) -> Iterator[None]:
        with _WATCH, _WATCH_SPECIAL:
            yield

    def stop_gradient(self, x: Array) -> Array:
        return x.detach()

    def stored_grad(self, x: Array) -> Array | None:
        if x.is_leaf or x.retains_grad:
            return x.grad
        raise GradientError(
            "was computed from other tensors, so torch keeps no .grad for it; make it a leaf "
            "with .detach().requires_grad_(), or use value_and_grad"
        )


def _input(x: Array, nested: bool) -> Array:
    """A new tensor on the same memory, so that the caller's keeps its `.grad` and its flags."""
    if nested and x.requires_grad:
        return x.view_as(x)
    return (x.clone() if x.is_inference() else x).detach().requires_grad_()


def _unshared(grad: Array, x: Array, seen: set[int]) -> Array:
    """`grad`, copied if it is expanded, or if its memory is that of a tensor in `seen`.

    Autograd hands one tensor to both sides of a sum, and expands the gradient of a total.
    """
    if grad is None or grad.layout != torch.strided:
        return grad
    root = grad if grad._base is None else grad._base
    if id(root) in seen or (grad.stride() != x.stride() and not grad.is_contiguous()):
        return torch.empty_like(x).copy_(grad)
    seen.add(id(root))
    return grad


register_autodiff("torch", TorchAutodiff())
