"""A rule as a `torch.optim.Optimizer`."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from portarr import ArgumentError, fmap, leaves, optim
from portarr.optim.foreign import ForeignSteps
from portarr.optim.rule import adjusted, settings
from portarr_ext.torch import backend

# Caches, kept outside the optimisers so that copies and checkpoints of them hold none.
_steppings: weakref.WeakKeyDictionary[Any, ForeignSteps] = weakref.WeakKeyDictionary()


def _differing(rule: optim.Rule, values: Mapping[str, Any]) -> dict[str, Any]:
    """The items of `values` that differ from a hyperparameter of that name in `rule`."""
    given = ((name, old, values[name]) for name, old in settings(rule) if name in values)
    return {name: value for name, old, value in given if value is not old and value != old}


def _hyperparameters(rule: optim.Rule) -> dict[str, Any]:
    """What `adjust` can set, by name, apart from names on which inner rules disagree."""
    found = dict(settings(rule))
    disputed = _differing(rule, found)
    return {name: value for name, value in found.items() if name not in disputed}


def _with_hyperparameters(rule: optim.Rule, values: Mapping[str, Any]) -> optim.Rule:
    """`rule` with those of `values` that are its hyperparameters."""
    differ = _differing(rule, values)
    return adjusted(rule, differ) if differ else rule


class RuleOptimizer(torch.optim.Optimizer):
    """The rule's hyperparameters are keys of the parameter groups, for schedulers to set."""

    def __init__(self, rule: optim.Rule, params: Any) -> None:
        self.rule = rule
        params = params.parameters() if isinstance(params, torch.nn.Module) else params
        super().__init__(params, _hyperparameters(rule))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "rule": self.rule}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _with_hyperparameters(self.rule, param_group)  # for its checks
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = super().state_dict()
        # A schedule is code, which `torch.load` refuses. The optimiser that loads has its own.
        groups = saved["param_groups"]
        saved["param_groups"] = [{k: v for k, v in g.items() if not callable(v)} for g in groups]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if any(record and "state" not in record for record in state_dict["state"].values()):
            raise ArgumentError(
                "this state_dict is another optimiser's; as_torch loads only what it saved itself"
            )
        before = self.param_groups
        # torch would cast the state to each parameter's dtype, which may be a half.
        super().load_state_dict({**state_dict, "state": {}})
        for old, group, saved in zip(
            before, self.param_groups, state_dict["param_groups"], strict=True
        ):
            group.update({key: value for key, value in old.items() if key not in group})
            for index, x in zip(saved["params"], group["params"], strict=True):
                if index in state_dict["state"]:
                    beside = functools.partial(torch.Tensor.to, device=x.device, copy=True)
                    self.state[x] = fmap(beside, state_dict["state"][index])

    def _with_named_tuples(self, record: dict[str, Any], x: Any) -> dict[str, Any]:
        """A checkpoint's record for `x`, with the rule's named tuples in place of its dicts."""
        if not leaves(record.get("state"), is_leaf=lambda part: isinstance(part, dict)):
            return record
        return record | {"state": optim.setup(self.rule, x.detach()).leaves[""]["state"]}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        rules = {}  # by parameter, so that one that is listed twice takes one step
        for group in self.param_groups:
            rule = _with_hyperparameters(self.rule, group)
            rules.update(
                {x: rule for x in group["params"] if x.grad is not None and backend.trains(x)}
            )
        if xs := list(rules):
            records = [self.state[x] for x in xs]
            stepping = _steppings.get(self) or _steppings.setdefault(self, ForeignSteps())
            with torch.no_grad():
                stepping.step(list(rules.values()), xs, [x.grad for x in xs], records)
        return loss
