"""Rules in other libraries' training loops, and what their extensions need to build those."""

from collections.abc import MutableMapping, Sequence
from typing import Any

from portarr.dispatch.backend import Array
from portarr.dispatch.device import resolve
from portarr.dispatch.interrupts import Uninterrupted
from portarr.errors import ArgumentError
from portarr.optim.checks import check_state_suffices
from portarr.optim.rule import Rule, checked
from portarr.optim.start import setup
from portarr.optim.state import Entry, Held, Layout, State, assembled, nest, unnest
from portarr.optim.step import advance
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


def parts(state: State) -> tuple[Layout, Sequence[Any], Any, Held]:
    """The arguments from which `State` makes this one."""
    return state._layout, state._numbers, state._steps, state._arrays


class ForeignSteps:
    """Steps in place, for a library that keeps a dict of state for each parameter."""

    def __init__(self) -> None:
        self._layout = Layout()
        self._numbers: Sequence[Any] = ()

    def step(
        self,
        rules: Sequence[Rule],
        xs: list[Array],
        dxs: list[Array],
        records: Sequence[MutableMapping[str, Any]],
    ) -> None:
        """Step each `x`. Its record, empty at first, gets the keys `step` and `state`."""
        entries, arrays = [], []
        for i, (rule, x, record) in enumerate(zip(rules, xs, records, strict=True)):
            if not record:
                record.update(step=0, state=setup(rule, {str(i): x}).leaves[str(i)]["state"])
            if "state" not in record:
                raise ArgumentError(
                    f"the state of parameter {i} is another optimiser's; clear it to start afresh"
                )
            held: list[Array] = []
            entries.append(Entry(str(i), (), tuple(x.shape), unnest(record["state"], held)))
            arrays.append(tuple(held))
        steps = tuple(int(record["step"]) for record in records)
        state = assembled(self._layout, entries, rules, steps, arrays)
        if (state._layout, state._numbers) != (self._layout, self._numbers):
            check_state_suffices(entries, rules)
            self._layout, self._numbers = state._layout, state._numbers
        with Uninterrupted():
            state, stepped = advance(state, xs, dxs, inplace=True)
            for record, entry, count, new in zip(
                records, entries, state._steps, state._arrays, strict=True
            ):
                record.update(step=count, state=nest(entry.form, iter(new)))
        if stepped is not xs:
            raise ArgumentError("a parameter cannot be written in place; give it its own memory")
