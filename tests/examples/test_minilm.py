import jax
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import portarr as pa
from examples import minilm
from portarr_conformance import assert_close

SENTENCES = [*minilm.SENTENCES, "", "Ünïcödé, and a rather longer sentence than any of the others."]


@pytest.fixture(scope="module")
def weights():
    return minilm.load_weights()


@pytest.fixture(scope="module")
def reference():
    """transformers' tokens, and its mean-pooled unit vectors."""
    tokens = AutoTokenizer.from_pretrained(minilm.MODEL)(
        SENTENCES, padding=True, return_tensors="pt"
    )
    ids, mask = tokens["input_ids"], tokens["attention_mask"]
    with torch.no_grad():
        states = AutoModel.from_pretrained(minilm.MODEL)(ids, mask).last_hidden_state
    mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return (ids.numpy(), mask.numpy()), torch.nn.functional.normalize(mean)


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "mlx", "jax:cpu:0"])
def test_it_matches_transformers_on_tuned_routes(device, weights, reference):
    tokens, expected = reference
    moved, (ids, mask) = pa.to_device((weights, tokens), device)
    with pa.strict():
        vectors = minilm.embed(moved, ids, mask)
    assert pa.device_of(weights) == "numpy" and pa.device_of(vectors) == device
    assert_close(vectors, expected, rtol=0, atol=1e-4, check_dtype=True)


def test_it_can_be_jitted(weights, reference):
    tokens, expected = reference
    arrays, structure = pa.flatten(pa.to_device(weights, "jax"))
    jitted = jax.jit(lambda arrays, *tokens: minilm.embed(pa.unflatten(structure, arrays), *tokens))
    assert_close(jitted(arrays, *pa.to_device(tokens, "jax")), expected, rtol=0, atol=1e-4)


def test_the_command_prints_similarities(reference, capsys):
    minilm.main(["--device", "torch:cpu", *SENTENCES])
    lines = capsys.readouterr().out.splitlines()
    printed = torch.tensor([[float(n) for n in line.split()[: len(lines)]] for line in lines])
    assert_close(printed, reference[1] @ reference[1].T, atol=1e-3)
    assert all(map(str.endswith, lines, SENTENCES))
