"""RMS, batch and group normalisation on NumPy."""

from typing import Any

import portarr as pa
from portarr.ops.channels import channel_affine, channel_moments, channel_sums
from portarr.ops.normalise import rms_norm_grad
from portarr.plugin import Host
from portarr_ext.host.network import channels, normalise
from portarr_ext.host.views import views


def _empty(x: Host, *rest: Any) -> str | None:
    return None if x.size else "an array is empty"


views.route(pa.rms_norm, normalise.rms_norm)
views.route(rms_norm_grad, normalise.rms_norm_grad)
views.route(channel_moments, channels.moments, _empty)
views.route(channel_affine, channels.affine, _empty)
views.route(channel_sums, channels.sums, _empty)
