"""Time programs on the first CUDA GPU beside their peers, and print a table."""

import argparse
import sys
from pathlib import Path

import portarr as pa
from benchmarks.gpu import GPUS, HOSTS, KERNELS, WORKLOADS, report
from benchmarks.gpu.processes import Processes
from benchmarks.harness import HEADER


def main(argv: list[str] | None = None) -> int:
    known = [*WORKLOADS, *KERNELS]
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--toy", action="store_true", help="run at toy sizes, with no GPU")
    parser.add_argument("--device", choices=[*GPUS, *HOSTS], help="by default, two in turn")
    parser.add_argument("--limit", type=float, default=240, help="seconds for each process")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep and reuse measurements")
    args = parser.parse_args(argv)
    devices = HOSTS if args.toy else GPUS
    if unknown := set(args.names) - set(known):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")
    if args.device not in (None, *devices):
        parser.error(f"--toy goes with {' and '.join(HOSTS)}, and only with those")
    chosen = [args.device] if args.device else devices
    try:
        for device in chosen:
            pa.Device(device)
    except pa.DeviceError as error:
        parser.error(f"{error}; with no GPU, pass --toy")
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    processes, failed = Processes(args.toy, args.limit, args.keep), False
    print(HEADER, flush=True)
    for name in args.names or known:
        for row in report.rows(name, chosen, processes):
            print(row, flush=True)
            failed |= isinstance(row, report.Failure)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
