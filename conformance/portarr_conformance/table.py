"""The closing table: what passed on each device, and by which route."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pytest

PROPERTY = "portarr"
"""The key in a test's `user_properties`, which reach the summary from xdist's workers too."""

_KINDS = "native", "kernel", "generic"


def tables(reports: Iterable[Any]) -> Iterator[tuple[str, list[str]]]:
    """Each device that the kit ran on, with the lines of its table."""
    outcomes: dict[str, str] = {}
    notes: dict[str, Any] = {}
    for report in reports:
        if isinstance(report, pytest.TestReport):
            test = f"{report.location[0]} {report.nodeid}"  # outside the root, ids name no file
            if outcomes.get(test, "passed") == "passed":
                outcomes[test] = report.outcome
            if note := dict(report.user_properties).get(PROPERTY):
                notes[test] = note
    tests = defaultdict(list)
    for test, note in notes.items():
        tests[note["device"]].append((outcomes[test], note))
    for device in sorted(tests):
        yield device, _lines(tests[device])


def _lines(tests: list[tuple[str, Any]]) -> list[str]:
    topics: dict[str, Counter[str]] = defaultdict(Counter)
    routes: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for outcome, note in tests:
        topics[note["topic"]][outcome] += 1
        for op, kind in note["routes"]:
            routes[op, kind][outcome] += 1
    lines = _aligned([["topic", "tests"], *([t, _count(topics[t])] for t in sorted(topics))])
    if ops := sorted({op for op, _ in routes}):
        rows = ([op, *(_count(routes[op, kind]) for kind in _KINDS)] for op in ops)
        lines += ["", *_aligned([["operation", *_KINDS], *rows])]
    return lines


def _count(outcomes: Counter[str]) -> str:
    words = {"passed": "passed", "failed": "FAILED", "skipped": "skipped"}
    return ", ".join(f"{outcomes[key]} {words[key]}" for key in words if outcomes[key]) or "-"


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
