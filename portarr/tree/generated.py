"""Generated code for trees of one structure, which recognises or changes them with no walk.

The value in slot `n` of the walked tree is in the variable `v{n}`.
"""

from collections.abc import Collection, Iterable, Mapping

from portarr.dispatch.registry import backend_of
from portarr.dispatch.source import Source, listed
from portarr.tree.classify import actions
from portarr.tree.flat import Flat
from portarr.tree.kinds import PLAIN, WeakKind
from portarr.tree.structure import EXACT, Node, token
from portarr.tree.ties import interned


def variables(slots: Iterable[int]) -> str:
    """The list of the values in these slots."""
    return listed([f"v{slot}" for slot in slots])


def can_match(flat: Flat) -> bool:
    """Whether all of a tree's ties show as one object in two places, as `write_match` needs."""
    return not flat.merged and WeakKind not in map(type, flat.kinds)


def write_match(
    source: Source, flat: Flat, numbers: Collection[int], made: Collection[int]
) -> None:
    """Require a tree that differs from `flat` only in its leaves and in these numbers' values.

    The root's children must have their variables. The caller has `made` the containers in some
    slots itself, so their classes go unchecked. The list `leaves` gets the leaves.
    """
    first_child = {node[0]: start for start, node in flat.redirected.items()}
    not_constant, ties = {*flat.leaf_slots, *flat.node_at}, []
    for node in reversed(flat.nodes):
        slot, refs = node[0], node[4]
        start = first_child.get(slot, refs[0] if refs else 0)
        children = range(start, start + len(refs))
        if slot:
            _write_split(source, node, children, check_class=slot not in made)
        for child, ref in zip(children, refs, strict=True):
            if child != ref:
                ties.append(f"v{child} is v{ref}")
            elif child in numbers:
                source.require(f"type(v{child}) is {source.constant(type(flat.objects[child]))}")
            elif child not in not_constant:
                _write_constant(source, child, flat.objects[child])
    for tie in ties:
        source.require(tie)
    source.add(f"leaves = {variables(flat.leaf_slots)}")
    containers = [n for n in flat.node_at if n and n not in made and not interned(flat.objects[n])]
    if len(flat.leaf_slots) > 1 or len(containers) > 1:
        identities = "".join(f", id(v{slot})" for slot in containers)
        count = len(flat.leaf_slots) + len(containers)
        source.require(f"len({{*map(id, leaves){identities}}}) == {count}")


def _write_split(source: Source, node: Node, children: range, check_class: bool) -> None:
    slot, kind, aux, keys, _ = node
    if kind.cls in (list, tuple) or (kind.cls is dict and aux is PLAIN):
        if check_class:
            source.require(f"type(v{slot}) is {source.constant(kind.cls)}")
        if kind.cls is dict and keys:
            both = source.constant((*keys, *map(type, keys)))
            source.require(f"(*v{slot}, *map(type, v{slot})) == {both}")
        values = ".values()" if kind.cls is dict and keys else ""
        source.add(f"{variables(children)} = v{slot}{values}")
        return
    _write_classified(source, slot, kind.cls)
    source.add(f"aux, keys, {variables(children)} = {source.constant(kind.split)}(v{slot})")
    if isinstance(kind, EXACT):
        same = f"aux == {source.constant(aux)}"
    else:
        same = _equals(source, "aux", aux)
    source.require(f"keys == {source.constant(keys)} and ({same})")


def _write_constant(source: Source, slot: int, value: object) -> None:
    source.require(_equals(source, f"v{slot}", value))
    if type(value).__module__ != "builtins":
        _write_classified(source, slot, type(value))


def _write_classified(source: Source, slot: int, cls: type) -> None:
    """Require an instance of `cls`, which has not been registered otherwise since."""
    known, action = source.constant(actions), source.constant(actions[cls])
    source.require(
        f"type(v{slot}) is {source.constant(cls)} and {known}[type(v{slot})] is {action}"
    )


def _equals(source: Source, name: str, value: object) -> str:
    tokens = f"{source.constant(token)}({name}) == {source.constant(token(value))}"
    mutable = type(value) in (list, dict, tuple)  # a tuple may hold one of the others
    return tokens if mutable else f"{name} is {source.constant(value)} or {tokens}"


def write_overwrite(
    source: Source, flat: Flat, new: Mapping[int, str], made: Collection[int]
) -> None:
    """`Flat.overwrite`, with an expression for each slot that may have a `new` value.

    The containers in the slots that are `made` are not the user's, and are left alone.
    """
    parameters, changed = flat.under("parameter").intersection(flat.leaf_slots), set(new)
    for slot, value in new.items():
        if slot in parameters:
            fit = source.constant(backend_of(flat.objects[slot]).as_parameter)
            value = f"{fit}(v{slot}, {value})"
        source.add(f"new{slot} = {value}")
    for slot, kind, aux, keys, refs in flat.nodes:
        if not slot or slot in made or changed.isdisjoint(refs):
            continue
        differs = " or ".join(f"new{ref} is not v{ref}" for ref in refs if ref in changed)
        children = listed(f"new{ref}" if ref in changed else f"v{ref}" for ref in refs)
        parts = f"{source.constant(aux)}, {source.constant(keys)}, {children}"
        if kind.mutable:
            source.add(f"if {differs}: {source.constant(kind.fill)}(v{slot}, {parts})")
        else:
            built = f"{source.constant(kind.build)}({parts})"
            source.add(f"new{slot} = {built} if {differs} else v{slot}")
            changed.add(slot)
