"""portarr's operations and control flow, under their own names, by torch's functions."""

import itertools
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import einsum, erf, matmul, sigmoid  # noqa: F401
from torch.nn.functional import elu, leaky_relu, linear, mish, relu, silu  # noqa: F401

import portarr

log_sigmoid = F.logsigmoid
softmax, log_softmax = torch.softmax, torch.log_softmax
stop_gradient = torch.Tensor.detach


def _betaln(a, b):
    b = torch.as_tensor(b, dtype=a.dtype)
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def _digamma(x):
    """The slope of torch's own has only nine digits, but for large arguments."""
    return (x + 50).digamma() - sum(1 / (x + k) for k in range(50))


special = SimpleNamespace(**vars(torch.special) | {"digamma": _digamma})
special.betaln, special.beta = _betaln, lambda a, b: _betaln(a, b).exp()
special.gamma, special.erfcinv = lambda x: x.lgamma().exp(), lambda y: (1 - y).erfinv()
special.gammaincc = lambda a, x: torch.igammac(torch.full_like(x, a), x)
special.rel_entr = lambda x, y: x * (x / y).log()


def hypot(a, b):
    """torch's own has no gradient at 0, where its norms have 0."""
    return torch.linalg.vector_norm(torch.stack(torch.broadcast_tensors(a, b)), dim=0)


def std(x, axis, keepdims):
    return torch.std(x, axis, correction=0, keepdim=keepdims)


def hardswish(x):
    return F.hardswish(x)


def softplus(x):
    return F.softplus(x, threshold=700)


def gelu(x, approximate=False):
    return F.gelu(x, approximate="tanh" if approximate else "none")


def logsumexp(x, axis, keepdims):
    return torch.logsumexp(x, axis, keepdims)


def batched_matmul(a, b, c, transpose_b, alpha, beta):
    return alpha * a @ (b.mT if transpose_b else b) + beta * c


def layer_norm(x, weight=None, bias=None, *, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rms_norm(x, weight=None, *, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def group_norm(x, groups, weight, bias, eps):
    return torch.group_norm(x.contiguous(), groups, weight, bias, eps)


def _packed(*tensors):
    """The backward pass of torch's batch norm ignores strides."""
    return [x if x is None else x.contiguous() for x in tensors]


def batch_norm(x, mean, var, weight, bias, eps):
    return F.batch_norm(*_packed(x, mean.detach(), var.detach(), weight, bias), eps=eps)


def batch_norm_train(x, mean, var, weight, bias, eps):
    mean, var = mean.detach().clone(), var.detach().clone()
    y = F.batch_norm(*_packed(x, mean, var, weight, bias), training=True, eps=eps)
    return y, mean.clone(), var.clone()


def cross_entropy(logits, target, **options):
    target = target if target.is_floating_point() else target.long()
    return F.cross_entropy(logits, target, **options)


binary_cross_entropy = F.binary_cross_entropy_with_logits


def attention(q, k, v, mask=None, causal=False, rounded=lambda scores: scores):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool)
    seen = seen.tril() if causal else seen
    if mask is not None:
        seen, scores = (seen & mask, scores) if mask.dtype == torch.bool else (seen, scores + mask)
    scores = rounded(scores)
    blind = ~seen.any(-1, keepdim=True)
    return (scores.masked_fill(~(seen | blind), -torch.inf).softmax(-1) * ~blind) @ v


def embedding(table, ids):
    return table[ids.long()]


def scatter(x, index, values, axis, reduce, inplace=False):
    shape = (*x.shape[:axis], len(index), *x.shape[axis + 1 :])
    values, index = values.expand(shape), index.long()
    if reduce == "set":
        last = torch.tensor([*{at: i for i, at in enumerate(index.tolist())}.values()])
        return x.index_copy(axis, index[last], values.index_select(axis, last))
    index = index.reshape(-1, *[1] * (x.ndim - 1 - axis)).expand(shape)
    return x.scatter_reduce(axis, index, values, "sum" if reduce == "sum" else f"a{reduce}")


def top_k(x, k, axis):
    values, indices = torch.sort(x, dim=axis, descending=True, stable=True)
    return values.narrow(axis, 0, k), indices.narrow(axis, 0, k)


def cumulative_max(x, axis):
    return x.cummax(axis)[0]


def cumulative_min(x, axis):
    return x.cummin(axis)[0]


def cumulative_logsumexp(x, axis):
    return x.logcumsumexp(axis)


def associative_scan(f, xs, reverse, axis):
    rows = [*itertools.accumulate(xs.unbind(axis)[:: -1 if reverse else 1], f)]
    return torch.stack(rows[:: -1 if reverse else 1], axis)


def quantile(x, q, axis):
    """torch's own does not keep the order of equal elements."""
    ordered, last = x.sort(dim=axis, stable=True)[0], x.shape[axis] - 1
    rank = max(0, min(int(q * last), last))
    low, high = ordered.select(axis, rank), ordered.select(axis, min(rank + 1, last))
    return low + (high - low) * (q * last - rank)


def interp(x, xs, ys):
    left = (x[..., None] >= xs[1:-1]).sum(-1)
    share = (x - xs[left]) / (xs[left + 1] - xs[left])
    return torch.lerp(ys[left], ys[left + 1], share.clamp(0, 1))


def grid_sample(x, grid, padding):
    return F.grid_sample(x, grid, padding_mode=padding, align_corners=False)


def bincount(ids, weights, length):
    return weights.new_zeros(length).index_add(0, ids.long(), weights)


def dynamic_slice(x, start, size, axis):
    return x.narrow(axis, int(start), size)


def dynamic_update_slice(x, values, start, axis):
    return x.slice_scatter(values, axis, int(start), int(start) + values.shape[axis])


def pad(x, widths, mode):
    if mode == "constant":
        return F.pad(x, [side for pair in widths[::-1] for side in pair])
    for axis, pair in enumerate(widths):
        x = x.index_select(axis, torch.from_numpy(np.pad(np.arange(x.shape[axis]), pair, mode)))
    return x


def resize(x, size, mode):
    return F.interpolate(x, size, mode="bilinear" if (mode, x.ndim) == ("linear", 4) else mode)


def _by_rank(name):
    return lambda x, *args, **options: getattr(F, f"{name}{x.ndim - 2}d")(x, *args, **options)


conv, conv_transpose = _by_rank("conv"), _by_rank("conv_transpose")
max_pool, avg_pool = _by_rank("max_pool"), _by_rank("avg_pool")
adaptive_max_pool, adaptive_avg_pool = _by_rank("adaptive_max_pool"), _by_rank("adaptive_avg_pool")


def lp_pool(x, window, stride):
    return _by_rank("lp_pool")(x, 2, window[0] if x.ndim == 3 else window, stride)


def _pulled(f, dy, arrays, *args, **options):
    with torch.enable_grad():
        arrays = [x.clone() if x.requires_grad else x.clone().requires_grad_() for x in arrays]
        return torch.autograd.grad(f(*arrays, *args, **options), arrays, dy, create_graph=True)


def _gradient_of(pool):
    return lambda dy, x, *args, **options: _pulled(pool, dy, [x], *args, **options)[0]


max_pool_grad, avg_pool_grad, lp_pool_grad = map(_gradient_of, (max_pool, avg_pool, lp_pool))
adaptive_max_pool_grad = _gradient_of(adaptive_max_pool)
adaptive_avg_pool_grad = _gradient_of(adaptive_avg_pool)


def conv_grad(dy, x, w, **options):
    return _pulled(conv, dy, [x, w], **options)


# torch has no such generator. Uncompiled draws are held to JAX's in tests of their own.


def dropout(x, rate, key):
    return x * torch.from_numpy(portarr.dropout(np.ones(x.shape), rate, key.contiguous().numpy()))


def _bernoulli(key, shape):
    return torch.from_numpy(portarr.random.bernoulli(key.contiguous().numpy(), shape))


random = SimpleNamespace(bernoulli=_bernoulli)


def _solve_triangular(a, b, transpose):
    return torch.linalg.solve(a.triu().mT if transpose else a.triu(), b)


def _eigh_apply(f, a):
    values, vectors = torch.linalg.eigh((a + a.mT) / 2)
    return vectors * f(values) @ vectors.mT


linalg = SimpleNamespace(
    solve_triangular=_solve_triangular,
    cho_solve=lambda factor, b: torch.cholesky_solve(b, factor),
    cholesky=lambda a, check: torch.linalg.cholesky(a),
    lu=torch.linalg.lu,
    lstsq=lambda a, b: torch.linalg.pinv(a) @ b,
    expm=torch.linalg.matrix_exp,
    eigh_apply=_eigh_apply,
)


def scan(f, carry, xs, reverse):
    rows = []
    for x in xs.flip(0) if reverse else xs:
        carry, y = f(carry, x)
        rows.append(y)
    return carry, torch.stack(rows[::-1] if reverse else rows)


def while_loop(cond, body, carry, max_steps):
    for _ in range(max_steps):
        if not cond(carry):
            break
        carry = body(carry)
    return carry


def cond(pred, if_true, if_false, *operands):
    return (if_true if pred else if_false)(*operands)


def vmap(f, in_axes, out_axes):
    def mapped(*arrays):
        rows = zip(*map(torch.unbind, arrays, in_axes), strict=True)
        return torch.stack([f(*row) for row in rows], out_axes)

    return mapped


def _clipped(dxs, limit):
    norm = torch.linalg.vector_norm(torch.cat([dx.flatten() for dx in dxs]))
    return [dx * torch.clamp(limit / (norm + 1e-6), max=1) for dx in dxs]


def _first_step(rules, xs, dxs):
    for rule in rules:
        dxs = rule(xs, dxs)
    return None, [x - dx for x, dx in zip(xs, dxs, strict=True)]


optim = SimpleNamespace(
    SGD=lambda lr: lambda xs, dxs: [lr * dx for dx in dxs],
    Adam=lambda lr, eps: lambda xs, dxs: [lr * dx / (dx.abs() + eps) for dx in dxs],
    WeightDecay=lambda rate: lambda xs, dxs: [dx + rate * x for x, dx in zip(xs, dxs, strict=True)],
    ClipNorm=lambda limit: lambda xs, dxs: [_clipped([dx], limit)[0] for dx in dxs],
    ClipGlobalNorm=lambda limit: lambda xs, dxs: _clipped(dxs, limit),
    chain=lambda *rules: rules,
    setup=lambda rules, xs, ties: rules,
    update=_first_step,
)
"""A rule is a function from the parameters and their gradients to its first steps."""


def remat(f):
    return f


def callback(f, *args, like):
    return f(*args)
