"""The tree in which gradients are returned."""

from collections.abc import Sequence
from typing import Any

from portarr.dispatch.late import Late
from portarr.tree.flat import Flat, is_floating_scalar
from portarr.tree.kinds import DictKind, WeakKind
from portarr.tree.structure import Node, rebuild


def gradient_tree(flat: Flat, grads: Sequence[Any]) -> Any:
    """The same tree with each leaf's gradient at its first path, and None at its others."""
    # A float that passed through would look like its own gradient.
    classes = [x.kind if type(x) is Late else type(x) for x in flat.objects]
    floats = {c for c in {*classes} if issubclass(c, float) or is_floating_scalar(c)}
    plain = [None if c in floats else x for c, x in zip(classes, flat.objects, strict=True)]
    values = plain.copy()
    for slot, grad in zip(flat.leaf_slots, grads, strict=True):
        values[slot] = grad
    if not flat.shared:
        return rebuild(values, flat.rebuilt, False)

    # What is met again is replaced by its blank twin, in which every array is None.
    count = len(values)
    values += [None if slot in flat.holders else x for slot, x in enumerate(plain)]
    containers: list[Node] = []
    for slot, kind, aux, keys, refs in flat.rebuilt:
        # None can be neither the target of a weak reference nor several keys of one dict.
        if slot in flat.holders and isinstance(kind, WeakKind):
            values[slot] = None
        elif slot in flat.holders and isinstance(kind, DictKind) and aux[1]:
            containers.append((slot, kind, (aux[0], ()), (), []))
        else:
            containers.append((slot, kind, aux, keys, refs))
    again, nodes = set(), []
    for slot, kind, aux, keys, refs in containers:
        children = []
        for key, ref in zip(keys, refs, strict=True):
            first = ref not in flat.holders or (ref != 0 and flat.parent(ref) == (slot, key))
            children.append(ref if first else count + ref)
            if not first:
                again.add(ref)
        nodes.append((slot, kind, aux, keys, children))
    blank = flat.below(again) & flat.holders
    twins: list[Node] = [
        (count + slot, kind, aux, keys, [count + ref if ref in blank else ref for ref in refs])
        for slot, kind, aux, keys, refs in containers
        if slot in blank
    ]
    return rebuild(values, [*twins, *nodes], flat.cyclic([*twins, *nodes]))
