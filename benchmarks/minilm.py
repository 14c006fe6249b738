"""The MiniLM example on a batch of 32 sentences, against transformers on torch."""

from collections.abc import Iterator
from functools import partial

import torch
from transformers import AutoModel

import portarr as pa
from benchmarks.harness import Row, compare, show
from examples import minilm

TEXT = "the survey found that most of the older bridges along the river needed repair " * 10


def rows() -> Iterator[Row]:
    model = AutoModel.from_pretrained(minilm.MODEL).eval()
    weights = minilm.load_weights()

    @torch.inference_mode()
    def reference(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = model(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))

    for longest in (12, 40, 126):
        lengths = (longest - i * longest // 64 for i in range(32))
        tokens = minilm.tokenize([" ".join(TEXT.split()[:length]) for length in lengths])
        peers = {"transformers": partial(reference, *pa.to_device(tokens, "torch:cpu"))}
        work = f"MiniLM-L6, 32 sentences of up to {tokens[0].shape[1]} tokens, NumPy"
        yield compare(work, partial(minilm.embed, weights, *tokens), peers, 1.0, rounds=15)


if __name__ == "__main__":
    show(rows())
