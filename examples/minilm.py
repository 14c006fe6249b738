"""Sentence embeddings with all-MiniLM-L6-v2, a BERT encoder, from one source on every backend.

python examples/minilm.py --device torch:cpu "A cat sat on the mat." "A kitten lay on a rug."
"""

import argparse
from dataclasses import dataclass
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import portarr as pa

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, EPS = 6, 12, 1e-12
MAX_TOKENS = 256  # where sentence-transformers truncates for this model
SENTENCES = ["A cat sat on the mat.", "A kitten is resting on a rug.", "Interest rates rose again."]

Array = Any
Affine = tuple[Array, Array]  # a weight and a bias


@dataclass
class Layer:
    query: Affine
    key: Affine
    value: Affine
    merge: Affine
    attention_norm: Affine
    expand: Affine
    contract: Affine
    output_norm: Affine


@dataclass
class Weights:
    words: Array
    positions: Array
    segments: Array
    norm: Affine
    layers: list[Layer]


def load_weights() -> Weights:
    """The published weights, on NumPy. The first call downloads them (90 MB)."""
    file = pa.load(hf_hub_download(MODEL, "model.safetensors"))

    def affine(name: str) -> Affine:
        return file[f"{name}.weight"], file[f"{name}.bias"]

    def layer(name: str) -> Layer:
        return Layer(
            query=affine(f"{name}.attention.self.query"),
            key=affine(f"{name}.attention.self.key"),
            value=affine(f"{name}.attention.self.value"),
            merge=affine(f"{name}.attention.output.dense"),
            attention_norm=affine(f"{name}.attention.output.LayerNorm"),
            expand=affine(f"{name}.intermediate.dense"),
            contract=affine(f"{name}.output.dense"),
            output_norm=affine(f"{name}.output.LayerNorm"),
        )

    return Weights(
        words=file["embeddings.word_embeddings.weight"],
        positions=file["embeddings.position_embeddings.weight"],
        segments=file["embeddings.token_type_embeddings.weight"],
        norm=affine("embeddings.LayerNorm"),
        layers=[layer(f"encoder.layer.{index}") for index in range(LAYERS)],
    )


def tokenize(sentences: list[str]) -> tuple[Array, Array]:
    """Token ids, and a mask that is 0 on padding, each of shape `(sentences, length)`."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    encoded = tokenizer.encode_batch(sentences)
    ids, mask = [e.ids for e in encoded], [e.attention_mask for e in encoded]
    return np.array(ids, np.int32), np.array(mask, np.int32)


def encode(layer: Layer, x: Array, attends: Array) -> Array:
    xp = pa.namespace(x)
    batch, length, width = x.shape

    def heads(projection: Affine) -> Array:
        split = xp.reshape(pa.linear(x, *projection), (batch, length, HEADS, width // HEADS))
        return xp.permute_dims(split, (0, 2, 1, 3))

    mixed = pa.attention(heads(layer.query), heads(layer.key), heads(layer.value), mask=attends)
    mixed = xp.reshape(xp.permute_dims(mixed, (0, 2, 1, 3)), x.shape)
    x = pa.layer_norm(x + pa.linear(mixed, *layer.merge), *layer.attention_norm, eps=EPS)
    hidden = pa.gelu(pa.linear(x, *layer.expand))
    return pa.layer_norm(x + pa.linear(hidden, *layer.contract), *layer.output_norm, eps=EPS)


def embed(weights: Weights, ids: Array, mask: Array) -> Array:
    """A unit vector for each row of `ids`: the mean of its tokens' states where `mask` is set."""
    xp = pa.namespace(weights.words, ids, mask)
    real = xp.astype(mask, xp.bool)
    places = weights.positions[: ids.shape[1], :] + weights.segments[0, :]
    x = pa.layer_norm(pa.embedding(weights.words, ids) + places, *weights.norm, eps=EPS)
    for layer in weights.layers:
        x = encode(layer, x, real[:, None, None, :])
    # The sum points the same way as the mean.
    pooled = pa.matmul(xp.astype(real, x.dtype)[:, None, :], x)[:, 0, :]
    return pooled / xp.clip(xp.linalg.vector_norm(pooled, axis=1, keepdims=True), 1e-12, None)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print the cosine similarities of sentences.")
    parser.add_argument("--device", default="numpy", help="such as torch:cpu, mlx or jax:cpu:0")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    args = parser.parse_args(argv)
    try:
        device = pa.Device(args.device)
    except pa.DeviceError as error:
        parser.error(str(error))
    weights, (ids, mask) = pa.to_device((load_weights(), tokenize(args.sentences)), device)
    vectors = embed(weights, ids, mask)
    similarities = pa.to_device(pa.batched_matmul(vectors, vectors, transpose_b=True), "numpy")
    for row, sentence in zip(similarities, args.sentences, strict=True):
        print(*(f"{value:6.3f}" for value in row), "", sentence)


if __name__ == "__main__":
    main()
