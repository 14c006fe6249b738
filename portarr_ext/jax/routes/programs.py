"""Programs on JAX, each as one `jax.jit`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from portarr.dispatch.interpreter import Site
from portarr.plugin import Array
from portarr.primitives import elementwise
from portarr.program.program import Program, Value
from portarr.program.runner import Arrays, Executable, Runner, on_host, register_runner
from portarr.program.simplify import placed, with_new_outputs
from portarr_ext.jax.exact import with_pairs_hidden, with_vectors_materialised
from portarr_ext.jax.namespace import materialise


class JaxRunner(Runner):
    jit = "jax.jit"

    def prepare(self, program: Program, inputs: Arrays) -> Executable:
        # The jit puts each new array with the inputs, or shards it as its uses suggest.
        program = placed(with_new_outputs(program), Site(program.site.backend, None))
        exact = with_vectors_materialised(with_pairs_hidden(program))
        # The constants are arguments, or XLA would keep a copy of each and try to fold it.
        whole = Program(
            program.site, [*program.inputs, *program.constants], exact.nodes, program.outputs
        )
        constants = [*program.constants.values()]

        def run(*arrays: Array) -> Arrays:
            return whole(*arrays)

        spent = [i for i, x in enumerate(program.inputs) if x.donated]
        jitted = jax.jit(run, donate_argnums=spent, keep_unused=True)
        jitted.trace(*inputs, *constants)  # which announces the routes, and is kept
        return Executable(program, lambda *arrays: jitted(*arrays, *constants), "jax.jit")

    def number(self, site: Site, value: Value, number: Any) -> Any:
        return on_host(value, number)

    def scan(
        self,
        site: Site,
        body: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]],
        carry: Arrays,
        xs: Arrays,
        length: int,
        reverse: bool,
    ) -> tuple[Arrays, Arrays]:
        return lax.scan(body, list(carry), list(xs), length, reverse)

    def while_loop(
        self, test: Callable[[Arrays], Array], body: Callable[[Arrays], Arrays], carry: Arrays
    ) -> Arrays:
        return lax.while_loop(test, body, list(carry))

    def cond(
        self, chosen: Array, if_true: Callable[[], Arrays], if_false: Callable[[], Arrays]
    ) -> Arrays:
        return lax.cond(chosen, if_true, if_false)


elementwise.materialise.spelt("jax")(materialise)
register_runner("jax", JaxRunner())
