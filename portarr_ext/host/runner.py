"""The runner of arrays in host memory."""

import math

from portarr.plugin import Arrays, Site
from portarr_ext.host.llvm import jit
from portarr_ext.host.rules import HOST
from portarr_ext.lowering.lower import Target
from portarr_ext.lowering.runner import KernelRunner


class HostRunner(KernelRunner):
    def target(self, site: Site, inputs: Arrays = ()) -> Target | str:
        return jit.declines(math.prod(x.shape) for x in inputs) or HOST
