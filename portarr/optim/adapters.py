"""Rules for other libraries' training loops. Each library's extension does the work."""

from typing import Any

from portarr.dispatch.device import resolve
from portarr.optim.rule import Rule, checked
from portarr.program.stepper import stepper_of


def as_torch(rule: Rule, params: Any) -> Any:
    """`rule` as a `torch.optim.Optimizer` of these parameters or parameter groups.

    >>> import torch
    >>> from portarr import optim
    >>> w = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = as_torch(optim.SGD(lr=0.25), [w])
    >>> w.sum().backward()
    >>> optimizer.step()
    >>> w.tolist()
    [0.75, 0.75]
    """
    return stepper_of(resolve("torch")[0]).adapt(checked(rule), params)


def as_optax(rule: Rule) -> Any:
    """`rule` as an `optax.GradientTransformation`.

    >>> import jax.numpy as jnp
    >>> from portarr import optim
    >>> transform, w = as_optax(optim.SGD(lr=0.25)), jnp.ones(2)
    >>> transform.update(w, transform.init(w), w)[0].tolist()
    [-0.25, -0.25]
    """
    return stepper_of(resolve("jax")[0]).adapt(checked(rule))
