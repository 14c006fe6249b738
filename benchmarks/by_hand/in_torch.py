"""The programs in torch. Each maker takes NumPy's arrays, and returns the work to time."""

import io
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import portarr as pa
from benchmarks.harness import Work
from examples.transformer import HEAD


def digits_loss(params: Any, images: Any, labels: Any) -> Any:
    x = F.relu(F.conv2d(images, *params["conv1"], padding=1))
    x = F.relu(F.max_pool2d(F.conv2d(x, *params["conv2"], padding=1), 2))
    return F.cross_entropy(F.linear(x.flatten(1), *params["dense"]), labels)


def transformer_loss(params: Any, inputs: Any, targets: Any) -> Any:
    x = F.embedding(inputs, params["embed"]) + params["position"]
    width = x.shape[-1:]
    for block in params["blocks"]:
        qkv = F.linear(F.layer_norm(x, width, *block["norm1"]), *block["qkv"])
        heads = qkv.reshape(*x.shape[:2], 3, -1, HEAD).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads.unbind(), is_causal=True).transpose(1, 2)
        x = x + F.linear(mixed.reshape(x.shape), *block["mix"])
        hidden = F.gelu(F.linear(F.layer_norm(x, width, *block["norm2"]), *block["up"]))
        x = x + F.linear(hidden, *block["down"])
    logits = F.linear(F.layer_norm(x, width, *params["norm"]), params["head"])
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def step(
    loss: Callable[..., Any], rule: Any, params: Any, batch: Any, place: str, jit: str | None
) -> Work:
    """A training step on a copy of `params`. `jit` is a mode of `torch.compile`."""
    params = pa.fmap(lambda x: torch.tensor(x, device=place, requires_grad=True), params)
    inputs, targets = (torch.tensor(x, device=place) for x in (batch[0], batch[1].astype(int)))
    optimiser = rule(pa.leaves(params))
    loss = torch.compile(loss, dynamic=False, mode=jit) if jit else loss

    def descend() -> Any:
        optimiser.zero_grad()
        value = loss(params, inputs, targets)
        value.backward()
        optimiser.step()
        return value.detach()

    return descend


def call(f: Callable[..., Any], place: str, *args: Any) -> Work:
    args = pa.to_device(args, f"torch:{place}")
    return lambda: f(*args)


def ode_gradient(params: Any, x: Any, steps: int) -> Any:
    w1, b1, w2 = params = [own.detach().requires_grad_() for own in params]
    for _ in range(steps):
        x = x + torch.tanh(x @ w1 + b1) @ w2 / steps
    return torch.autograd.grad(torch.sum(x * x), params)


def sinkhorn(scores: Any, steps: int) -> Any:
    (n, m), columns = scores.shape, torch.zeros_like(scores[:1])
    for _ in range(steps):
        rows = -math.log(n) - torch.logsumexp(scores + columns, 1, keepdim=True)
        columns = -math.log(m) - torch.logsumexp(scores + rows, 0, keepdim=True)
    return rows, columns


per_example = torch.func.vmap(torch.func.grad(digits_loss), (None, 0, 0))


def mlp_loss(params: Any, x: Any, labels: Any) -> Any:
    for layer in params[:-1]:
        x = torch.tanh(F.linear(x, *layer))
    return F.cross_entropy(F.linear(x, *params[-1]), labels)


def hessian_forward(params: Any, v: Any, *batch: Any) -> Any:
    return torch.func.jvp(lambda p: torch.func.grad(mlp_loss)(p, *batch), (params,), (v,))[1]


def hessian_reverse(params: Any, v: Any, *batch: Any) -> Any:
    return torch.func.vjp(lambda p: torch.func.grad(mlp_loss)(p, *batch), params)[1](v)[0]


def resnet_logits(params: Any, statistics: Any, x: Any, kept: Any = None) -> Any:
    """ResNet-18. A dropout's scaled mask puts it in training mode."""

    def normed(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        w = params[f"{conv}.weight"]
        running = (statistics[f"{norm}.running_{name}"] for name in ("mean", "var"))
        affine = params[f"{norm}.weight"], params[f"{norm}.bias"]
        x = F.conv2d(x, w, None, stride, int(w.shape[-1]) // 2)
        return F.batch_norm(x, *running, *affine, training=kept is not None)

    x = F.max_pool2d(normed(x, "conv1", "bn1", 2).relu_(), 3, 2, 1)
    for block in (f"layer{i}.{j}" for i in range(1, 5) for j in range(2)):
        halves = f"{block}.downsample.0.weight" in params
        y = normed(x, f"{block}.conv1", f"{block}.bn1", 1 + halves).relu_()
        if halves:
            x = normed(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = normed(y, f"{block}.conv2", f"{block}.bn2").add_(x).relu_()
    x = x.mean((2, 3))
    return F.linear(x if kept is None else x * kept, params["fc.weight"], params["fc.bias"])


def exported(f: Callable[..., Any], *args: Any) -> Work:
    """`f` in ONNX Runtime, as a function of its last argument. The others are constants."""
    import onnxruntime

    *weights, x = pa.to_device(args, "torch:cpu")
    module, file = torch.nn.Module(), io.BytesIO()
    module.forward = lambda x: f(*weights, x)
    torch.onnx.export(module.eval(), (x,), file, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": args[-1]})
