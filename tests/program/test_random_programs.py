"""The random programs reach all that they should, and a wrong kernel would not get past them."""

import functools
import itertools
import re
import subprocess
import sys

import pytest

import portarr as pa
from portarr.dispatch.op import built_in
from portarr.dispatch.primitive import PRIMITIVES
from portarr_conformance.random_programs import check
from portarr_ext.host.rules import HOST
from portarr_ext.lowering import steps
from portarr_ext.lowering.builder import Builder

DTYPES = pa.Device("numpy").dtypes
SEEDS = range(2000)
WITH_PAIRS = [41, 53, 57, 164, 176, 201, 259, 405, 622, 689]
WITH_RULES = [5, 6, 11, 23, 28, 41, 54, 91, 170, 198, 256, 266, 341, 349, 447, 458, 629, 737]
WITH_PRIMITIVES = [
    *(3, 5, 6, 12, 18, 20, 28, 29, 31, 39, 41, 49, 58, 67, 83, 84, 91, 95, 101, 103, 140, 145),
    *(159, 168, 170, 184, 204, 262, 266, 271, 282, 295, 296, 314, 326, 327, 349, 353, 366, 381),
    *(385, 400, 417, 438, 447, 458, 537, 629, 737, 50, 65),
]
"""The seeds that are tried first. After a change to the kinds, a test goes on through the others,
which takes minutes, and prints a new list for `pytest -s`."""

REDUCING, INDEXED = {"sum", "extreme"}, {"scatter", "combining scatter"}
COMPUTING = {"arithmetic", "function", "integer", "test", "where", "astype", *REDUCING}
# An index is checked in memory before it is used, so no kind feeds a gather.
PAIRS = {
    *itertools.product({"load", "gather", "position", *COMPUTING}, {"store", *INDEXED, *COMPUTING})
} - {*itertools.product(REDUCING, INDEXED)}  # a kernel's inner loops are reduced or else ordered


def until_empty(missing, first):
    """Seeds, for as long as the caller has not emptied the set."""
    useful = []
    for seed in itertools.takewhile(lambda _: missing, [*first, *SEEDS]):
        before = len(missing)
        yield seed
        useful += [seed] * (len(missing) < before)
    print("useful seeds:", useful)


def kind_of(term):
    if term.op == "load":
        return "gather" if term.args else "load"
    if term.op in ("position", "sum", "where", "astype", "max", "min"):
        return "extreme" if term.op in ("max", "min") else term.op
    if not term.args:
        return "constant"
    if "float" not in term.dtype:
        return "test" if term.dtype == "bool" else "integer"
    return "arithmetic" if term.cost < 16 else "function"


def pairs_in(terms, stores):
    """Each kind of term in a kernel, with each kind of term or store that depends on it."""
    feeding = []
    for term in terms:
        before = set().union(*(feeding[i] for i in term.args))
        yield from itertools.product(before, [kind_of(term)])
        feeding.append({*before, kind_of(term)})
    for store in stores:
        kind = "store" if store.at is None else "combining " * bool(store.combine) + "scatter"
        yield from itertools.product(feeding[store.term], [kind])


def test_every_kind_meets_every_other_in_one_kernel_and_is_right(monkeypatch):
    unmet, valid = set(PAIRS), steps.check

    def noting(loops, reads, writes, terms, stores):
        unmet.difference_update(pairs_in(terms, stores))
        valid(loops, reads, writes, terms, stores)

    monkeypatch.setattr(steps, "check", noting)
    for seed in until_empty(unmet, WITH_PAIRS):
        if failure := check.failure(seed, "numpy"):
            pytest.fail(failure, pytrace=False)
    assert not unmet


def test_every_rule_of_the_host_kernels_is_used_and_is_right(monkeypatch):
    unused = {*HOST.rules.lowers} - {"real", "imag", "conj"}  # complex arrays have formulas

    def noting(name, lower, *args):
        unused.discard(name)
        return lower(*args)

    for name, lower in HOST.rules.lowers.items():
        monkeypatch.setitem(HOST.rules.lowers, name, functools.partial(noting, name, lower))
    for seed in until_empty(unused, WITH_RULES):
        if failure := check.failure(seed, "numpy"):
            pytest.fail(failure, pytrace=False)
    assert not unused


@pytest.mark.filterwarnings("ignore:the loss does not depend")
def test_every_primitive_and_operation_is_among_them():
    # A program has one device, and no shape that depends on values.
    unseen = {*PRIMITIVES, *built_in} - {"move", "nonzero"}
    for seed in until_empty(unseen, WITH_PRIMITIVES):
        source = check.program(seed, DTYPES)
        program = check.compiled(source).program(*check.arguments_on("numpy", source))
        named = re.findall(r"pa\.(\w+)\(", source.function)  # some are made of others
        unseen.difference_update(named, (node.primitive.name for node in program.everywhere()))
    assert not unseen


def test_a_wrong_kernel_is_found_and_shrunk_to_a_script(monkeypatch):
    reduce = Builder.reduce
    monkeypatch.setattr(
        Builder, "reduce", lambda own, op, *args: reduce(own, op.replace("min", "max"), *args)
    )
    seeds = (seed for seed in SEEDS[1000:] if "xp.min(" in check.program(seed, DTYPES).function)
    script = next(filter(None, (check.failure(seed, "numpy") for seed in seeds)))
    assert "elements wrong" in script and "min" in script
    assert len(re.findall(r"^ +v\d+ = ", script, re.MULTILINE)) <= 2
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
