"""SmolLM2-135M with weights of 8 and 4 bits: the time of a token, and what the rounding costs.

It needs the extra `bench`, which builds llama.cpp for this CPU. A portable build may have no AVX2.
"""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import llama_cpp
import numpy as np
from tokenizers import Tokenizer

import portarr as pa
from benchmarks import new_shapes
from benchmarks.harness import Row, Work, compare, show
from examples import chat
from portarr_ext.host.runtime import cores

CONTEXT = 64
TOKENS = np.random.default_rng(0).integers(100, 10_000, CONTEXT + 1, np.int32)
TEXT = "".join(topics[name] for name in ("objects", "exceptions", "execmodel", "truth"))
"""Prose that every Python has: pages of the language reference."""
CHUNKS, CHUNK = 6, 256


def token(model: chat.Model) -> Work:
    """The logits of one more token, with `CONTEXT` in the cache."""
    forward = pa.compile(chat.forward)
    cache = forward(model, chat.new_cache(model, 2 * CONTEXT), TOKENS[:-1])[1]

    def work() -> Any:
        nonlocal cache
        logits, longer = forward(model, cache, TOKENS[-1:])
        cache = replace(longer, length=cache.length)
        return logits

    return work


def _perplexity(loss: Callable[[Any], Any]) -> float:
    """Of `TEXT`, given a model's mean loss on a chunk of tokens."""
    tokenizer = Tokenizer.from_file(str(chat.file_of(chat.MODEL, "tokenizer.json")))
    tokens = np.array(tokenizer.encode(TEXT).ids[: CHUNKS * CHUNK], np.int32)
    return float(np.exp(np.mean([*map(loss, tokens.reshape(CHUNKS, CHUNK))])))


def perplexity(model: chat.Model) -> float:
    @pa.compile
    def loss(model: chat.Model, cache: chat.Cache, tokens: Any) -> Any:
        states, _ = chat.states(model, cache, tokens[:-1])
        return pa.cross_entropy(chat.linear(states, model.words), tokens[1:])

    return _perplexity(lambda tokens: loss(model, chat.new_cache(model, CHUNK), tokens))


def _write_gguf(model: chat.Model, path: Path) -> None:
    """The float32 model and its tokenizer, in llama.cpp's format."""
    first, width = model.layers[0], model.head_width
    file = gguf.GGUFWriter(path, "llama")
    file.add_block_count(len(model.layers))
    file.add_context_length(2048)
    file.add_embedding_length(len(model.norm))
    file.add_feed_forward_length(len(first.gate))
    file.add_head_count(len(first.query) // width)
    file.add_head_count_kv(len(first.key) // width)
    file.add_layer_norm_rms_eps(model.eps)
    file.add_rope_freq_base(model.theta)
    pairs = json.loads(chat.file_of(chat.MODEL, "tokenizer.json").read_text("utf-8"))["model"]
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(sorted(pairs["vocab"], key=pairs["vocab"].get))
    file.add_token_merges(pairs["merges"])
    file.add_add_bos_token(False)

    def in_pairs(weight: Any) -> Any:
        """llama.cpp turns neighbouring rows of a head, and not those of its two halves."""
        return (
            weight.reshape(-1, 2, width // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        )

    file.add_tensor("token_embd.weight", model.words)
    file.add_tensor("output_norm.weight", model.norm)
    for i, x in enumerate(model.layers):
        tensors = {
            "attn_norm": x.attention_norm,
            "attn_q": in_pairs(x.query),
            "attn_k": in_pairs(x.key),
            "attn_v": x.value,
            "attn_output": x.merge,
            "ffn_norm": x.mlp_norm,
            "ffn_gate": x.gate,
            "ffn_up": x.expand,
            "ffn_down": x.contract,
        }
        for name, tensor in tensors.items():
            file.add_tensor(f"blk.{i}.{name}.weight", tensor)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def as_q4_0(model: chat.Model, folder: Path) -> Path:
    """llama.cpp's own rounding of a float32 model, which also leaves 8 bits to the embeddings."""
    _write_gguf(model, wide := folder / "float32.gguf")
    options, narrow = llama_cpp.llama_model_quantize_default_params(), folder / "q4_0.gguf"
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(bytes(wide), bytes(narrow), options):
        raise RuntimeError(f"llama.cpp could not quantise {wide}")
    return narrow


def _loaded(path: Path, **options: bool) -> llama_cpp.Llama:
    threads = {"n_threads": cores.count(), "n_threads_batch": cores.count()}
    return llama_cpp.Llama(str(path), n_ctx=CHUNK, verbose=False, **threads, **options)


def token_in_llama_cpp(path: Path, flash_attn: bool) -> Work:
    model = _loaded(path, flash_attn=flash_attn)
    model.eval(TOKENS[:CONTEXT].tolist())

    def work() -> None:
        model.n_tokens = CONTEXT
        model.eval([int(TOKENS[CONTEXT])])

    return work


def perplexity_in_llama_cpp(path: Path) -> float:
    model = _loaded(path, logits_all=True)

    def loss(tokens: Any) -> Any:
        model.reset()
        model.eval(tokens.tolist())
        return pa.cross_entropy(model.scores[: CHUNK - 1], tokens[1:])

    return _perplexity(loss)


def lora_in_bfloat16(length: int = 64) -> Row:
    """The adapters and the optimiser's state are float32, and all else is bfloat16."""
    model = chat.load_model()
    ours = partial(new_shapes.lora_step(model), length)
    adapters = new_shapes.new_adapters(model)
    theirs = partial(new_shapes.lora_step_in_torch(adapters, "bfloat16"), length)
    np.testing.assert_allclose(float(ours()), float(theirs()), 0.02)
    work = f"LoRA step on SmolLM2-135M, {length} tokens, bfloat16, numpy"
    return compare(work, ours, {"transformers": theirs}, 0.8, rounds=2)


def rows() -> Iterator[Row]:
    wide = pa.to_device(chat.load_model(), "numpy", dtype="float32")
    narrow = {bits: chat.in_bits(wide, bits) for bits in (8, 4)}
    exact, rounded = perplexity(wide), {bits: perplexity(narrow[bits]) for bits in narrow}
    for bits, ours in rounded.items():
        yield Row(f"SmolLM2-135M, perplexity, {bits} bits", ours, "float32", exact, unit="")
    work = f"SmolLM2-135M, a token after {CONTEXT}, {{}} bits, numpy"
    yield compare(work.format(8), token(narrow[8]), {"float32": token(wide)}, 0.4)
    with tempfile.TemporaryDirectory() as folder:
        path, name = as_q4_0(wide, Path(folder)), "llama.cpp's Q4_0"
        theirs = perplexity_in_llama_cpp(path)
        np.testing.assert_allclose(rounded[4], theirs, 0.03, err_msg="the two models differ")
        yield Row("SmolLM2-135M, perplexity, 4 bits", rounded[4], name, theirs, unit="")
        peers = {name: token_in_llama_cpp(path, False)}
        peers[f"{name}, flash attention"] = token_in_llama_cpp(path, True)
        yield compare(work.format(4), token(narrow[4]), peers, 1.2)
    yield lora_in_bfloat16()


if __name__ == "__main__":
    show(rows())
