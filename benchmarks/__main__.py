"""`python -m benchmarks [NAME ...]`: print benchmarks, and renew their rows and chart in docs/."""

import argparse
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.harness import HEADER, measure

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
TABLE = re.compile(r"^`python -m benchmarks (\w+)`\n\n((?:\|.*\n)*)", re.M)


def draw(page: str) -> None:
    """A bar for each row that has a target, with the target marked."""
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    bars = [
        (work, float(ratio), float(target), colour % 10)
        for colour, (_, table) in enumerate(TABLE.findall(page))
        for work, ratio, target in re.findall(r"^\| (.*?) \|.*\| (\S+)× \| (\S+)×", table, re.M)
    ]
    works, ratios, targets, colours = zip(*bars, strict=True)
    places = range(len(bars))
    figure = Figure(figsize=(11, 1 + 0.17 * len(bars)), layout="constrained")
    axes = figure.subplots()
    lengths = [ratio - 1 for ratio in ratios]
    axes.barh(places, lengths, left=1, color=[f"C{colour}" for colour in colours])
    axes.scatter(targets, places, marker="|", color="black", label="target", zorder=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", ylim=(len(bars), -1), title="portarr ÷ fastest peer (left is better)")
    axes.set_yticks(places, works, fontsize=7)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.legend()
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "portarr"})
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


def _work(row: str) -> str:
    return row.split(" | ")[0]


def renewed(page: str, name: str, rows: list[str]) -> str:
    """The page with new figures in one table. It gains no work that it does not list already."""
    table = next(table for table in TABLE.finditer(page) if table[1] == name)
    listed = {*map(_work, table[2].splitlines()[2:])}
    if gone := listed - {*map(_work, rows)}:
        raise SystemExit(f"{PAGE} lists rows that {name} no longer has: {sorted(gone)}")
    new = "\n".join([HEADER, *(row for row in rows if _work(row) in listed), ""])
    return page[: table.start(2)] + new + page[table.end(2) :]


def main() -> None:
    known = [name for name, _ in TABLE.findall(PAGE.read_text())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    names = parser.parse_args().names or known
    if unknown := set(names) - set(known):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    for name in names:
        # A process each, so that no benchmark inherits another's threads or heap.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            rows = process.submit(measure, name).result()
        PAGE.write_text(renewed(PAGE.read_text(), name, [*map(str, rows)]))
    draw(PAGE.read_text())


if __name__ == "__main__":
    main()
