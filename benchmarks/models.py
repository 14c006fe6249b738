"""Published models under `compile`. Each function builds one for a device, with its peers."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoModelForCausalLM

import portarr as pa
from benchmarks.by_hand import in_torch
from benchmarks.harness import Work
from benchmarks.workloads import Workload, called, finished, normal, place_of
from examples import chat, minilm, resnet

TEXT = "the survey found that most of the older bridges along the river needed repair " * 10


def minilm_batch(device: str, longest: int = 40) -> Workload:
    lengths = (longest - i * longest // 64 for i in range(32))
    tokens = minilm.tokenize([" ".join(TEXT.split()[:length]) for length in lengths])

    def reference() -> Work:
        model = AutoModel.from_pretrained(minilm.MODEL).eval().to(place_of(device))

        @torch.inference_mode()
        def embed(ids: Any, mask: Any) -> Any:
            states = model(input_ids=ids, attention_mask=mask).last_hidden_state
            return torch.nn.functional.normalize((states * mask[..., None]).sum(1))

        return partial(embed, *pa.to_device(tokens, f"torch:{place_of(device)}"))

    return Workload(
        f"MiniLM-L6, 32 sentences of up to {tokens[0].shape[1]} tokens",
        called(minilm.embed, device, minilm.load_weights(), *tokens),
        {"transformers": reference},
        0.8,
    )


def chat_token(device: str, dtype: str = "float32", context: int = 64) -> Workload:
    """The logits of one more token, with so many in the cache."""
    tokens = np.random.default_rng(0).integers(100, 10_000, context + 1, np.int32)
    model = pa.to_device(chat.load_model(), device, dtype=dtype)
    prompt, token = pa.to_device((tokens[:-1], tokens[-1:]), device)
    cache = chat.forward(model, chat.new_cache(model, 2 * context), prompt)[1]
    forward = pa.compile(chat.forward)

    def ours() -> Any:
        nonlocal cache
        logits, longer = forward(model, cache, token)
        cache = replace(longer, length=cache.length)
        return logits

    def reference() -> Work:
        theirs = AutoModelForCausalLM.from_pretrained(chat.MODEL, dtype=getattr(torch, dtype))
        run = torch.inference_mode()(theirs.eval().to(place_of(device)))
        ids = torch.tensor(tokens[None], device=place_of(device)).long()
        past = run(ids[:, :-1]).past_key_values

        def work() -> Any:
            logits = run(ids[:, -1:], past_key_values=past).logits
            past.crop(-1)
            return logits

        return work

    return Workload(
        f"SmolLM2-135M, a token after {context}, {dtype}",
        finished(ours, device),
        {"transformers": reference},
        0.4,
        tolerance=1e-3 if dtype == "float32" else 0.05,
    )


def resnet_inference(device: str, batch: int = 1, size: int = 224) -> Workload:
    args = *resnet.load_weights(), *normal((batch, 3, size, size))
    peers = {"torch": partial(in_torch.call, in_torch.resnet_logits, place_of(device), *args)}
    if on_host := place_of(device) == "cpu":
        peers["ONNX Runtime"] = partial(in_torch.exported, in_torch.resnet_logits, *args)
    return Workload(
        f"ResNet-18 inference, batch of {batch}",
        called(resnet.infer, device, *args),
        dict(peers),
        0.95,
        ("torch",) if on_host else (),
    )


def resnet_step(device: str, batch: int = 16, size: int = 224) -> Workload:
    start = resnet.new_run(*resnet.load_weights(), [*"0123456789"], size, seed=0)
    images, labels = *normal((batch, 3, size, size)), np.arange(batch, dtype=np.int32) % 10
    run, given = pa.to_device((start, (images, labels)), device, copy=True)

    def ours() -> Any:
        run.params, run.statistics, run.state, value = resnet.descend(
            run.params, run.statistics, run.state, *given, run.key
        )
        return value

    def reference(layout: Any) -> Work:
        """It is given the dropout's mask, which portarr draws at every step."""
        kept = pa.dropout(np.ones((batch, 512), np.float32), resnet.DROPOUT, start.key)
        statistics, kept = pa.to_device((start.statistics, kept), f"torch:{place}", copy=True)

        def loss(params: Any, x: Any, labels: Any) -> Any:
            logits = in_torch.resnet_logits(params, statistics, x.to(memory_format=layout), kept)
            return torch.nn.functional.cross_entropy(logits, labels)

        rule = partial(torch.optim.SGD, lr=resnet.LR, momentum=0.9, fused=True)
        return in_torch.step(loss, rule, start.params, (images, labels), place, jit=None)

    place = place_of(device)
    layouts = {"torch": torch.contiguous_format, "torch, channels last": torch.channels_last}
    return Workload(
        f"training step, ResNet-18, batch of {batch}",
        finished(ours, device),
        {name: partial(reference, layout) for name, layout in layouts.items()},
        0.9,
        tolerance=1e-2,
    )
