"""`python -m portarr`: the kinds of route that each operation has on each device."""

from portarr.dispatch.device import device_at
from portarr.dispatch.op import built_in
from portarr.dispatch.registry import usable_backends
from portarr.errors import DeviceError
from portarr.tree.summary import in_columns


def main() -> None:
    backends, errors = usable_backends()
    devices = []
    for backend in backends:
        try:
            backend.load_routes()
            devices += [device_at(backend, place) for place in backend.devices()]
        except DeviceError as error:
            errors.append(error)
    rows = [["operation", *devices]]
    for name, operation in sorted(built_in.items()):
        kinds = [[c.kind for c in operation.candidates.get(d.backend, ())] for d in devices]
        without = "generic" if operation.announced else "by parts"
        rows.append([name, *("+".join(dict.fromkeys(found)) or without for found in kinds)])
    print(*in_columns(rows), sep="\n")
    print("\nA route may decline a call; portarr.explain(op, *args) gives the one taken, and why.")
    for problem in errors:
        print(problem)


if __name__ == "__main__":
    main()
