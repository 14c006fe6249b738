"""`python -m portarr`: the kinds of route that each operation has on each device."""

import portarr
from portarr.dispatch.op import built_in
from portarr.dispatch.registry import loaded, usable_backends


def main() -> None:
    devices = portarr.devices()
    rows = [["operation", *devices]]
    for device in devices:
        loaded[device.backend].load_routes()
    for name, operation in sorted(built_in.items()):
        kinds = [[c.kind for c in operation.candidates.get(d.backend, ())] for d in devices]
        rows.append([name, *("+".join(dict.fromkeys(found)) or "generic" for found in kinds)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print("\nA route may decline a call; portarr.explain(op, *args) gives the one taken, and why.")
    for error in usable_backends()[1]:
        print(error)


if __name__ == "__main__":
    main()
