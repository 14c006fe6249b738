"""The few lines of a compiled function's call that dynamo follows."""

from typing import Any

import torch

from portarr_ext.torch import private
from portarr_ext.torch.dynamo import operators
from portarr_ext.torch.dynamo.sites import SITES, CallSite, Refused
from portarr_ext.torch.dynamo.trees import Parts, Skeleton, joined


def in_graph(f: Any, captures: Any, args: Any, kwargs: Any) -> tuple[str | None, Any]:
    """Put a call in dynamo's graph. It gives None and the result, or else why it cannot."""
    parts = Parts()
    skeleton = parts.split((f, args, kwargs))
    if parts.unknown is None:
        parts.add_object(captures)
    if parts.unknown is not None:
        return f"torch.compile cannot take apart {parts.unknown}", None
    key = _new_site(skeleton, *parts.objects)
    if not key:
        return "portarr cannot ask this torch what its compiler has traced", None
    _plan(key, parts.leaves)
    site = getattr(SITES, key)
    if site.refusal is not None:
        return site.refusal, None
    leaves = _results(key, parts.leaves, [torch.as_tensor(x) for x in site.outer_arrays])
    if site.late_refusal is not None:
        return site.late_refusal, None
    return None, joined(site.result.skeleton, leaves, site.result.objects)


@torch.compiler.assume_constant_result
def _new_site(skeleton: Skeleton, *objects: Any) -> str:
    changes = private.changes_so_far()
    if changes is None:
        return ""
    site = CallSite(objects[-1], skeleton, objects[:-1], changes)
    # The caller may use one of the site's outer arrays too, and another in its place next time.
    return site.key if private.guard_aliases(f".{site.key}.") else ""


# Dynamo calls these two with fake tensors and does not look inside. So does AOTAutograd, which
# notes the operators that they call.


@torch.compiler.allow_in_graph
def _plan(key: str, leaves: list[Any]) -> None:
    site = getattr(SITES, key)
    if not site.planned and site.refusal is None:
        try:
            site.plan(leaves)
        except Refused as refusal:
            site.refusal = str(refusal)
        except Exception as error:  # it comes again as itself, from the call between two graphs
            site.refusal = f"{type(error).__name__}: {error}"


@torch.compiler.allow_in_graph
def _results(key: str, leaves: list[Any], outer: list[Any]) -> list[Any]:
    site = getattr(SITES, key)
    if any(map(private.is_written, outer)):
        site.late_refusal = "it reads an outer array that the compiled caller has written to"
    return site.exported(leaves) if site.exporting else operators.results(site, leaves, outer)
