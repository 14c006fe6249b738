"""Published models under `compile`. Each function builds one for a device, with its peers."""

from functools import partial
from typing import Any

import torch
from transformers import AutoModel

import portarr as pa
from benchmarks.harness import Work
from benchmarks.workloads import Workload, called, place_of
from examples import minilm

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
