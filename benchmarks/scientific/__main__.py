"""`python -m benchmarks.scientific [NAME ...]`: print some of the scientific programs' rows."""

from benchmarks.programs import main
from benchmarks.scientific import NAMES, rows

main(NAMES, rows)
