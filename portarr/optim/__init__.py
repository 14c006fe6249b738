"""Optimisers: each rule written once, and fused on every backend."""

from portarr.optim.edit import adjust, freeze, thaw
from portarr.optim.foreign import as_optax, as_torch
from portarr.optim.rule import Rule
from portarr.optim.rules.adam import (
    LAMB,
    AdaBelief,
    Adam,
    Adamax,
    AdamW,
    AMSGrad,
    NAdam,
    OAdam,
    RAdam,
    Yogi,
)
from portarr.optim.rules.adaptive import Adadelta, Adafactor, Adagrad, RMSprop, Rprop
from portarr.optim.rules.gradients import (
    ClipGlobalNorm,
    ClipNorm,
    ClipValue,
    SignDecay,
    WeightDecay,
)
from portarr.optim.rules.momentum import LARS, SGD, Lion, Momentum, Muon, Nesterov
from portarr.optim.rules.wrappers import Accumulate, MixedPrecision, chain
from portarr.optim.schedules import Constant, Cosine, Exponential, Linear, Piecewise, Warmup
from portarr.optim.start import setup
from portarr.optim.state import State
from portarr.optim.step import update

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "AMSGrad",
    "Accumulate",
    "AdaBelief",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ClipGlobalNorm",
    "ClipNorm",
    "ClipValue",
    "Constant",
    "Cosine",
    "Exponential",
    "Linear",
    "Lion",
    "MixedPrecision",
    "Momentum",
    "Muon",
    "NAdam",
    "Nesterov",
    "OAdam",
    "Piecewise",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Rule",
    "SignDecay",
    "State",
    "Warmup",
    "WeightDecay",
    "Yogi",
    "adjust",
    "as_optax",
    "as_torch",
    "chain",
    "freeze",
    "setup",
    "thaw",
    "update",
]
