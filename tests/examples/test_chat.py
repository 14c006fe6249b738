"""A tiny random Llama, against transformers."""

import copy
from math import gcd

import jax
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM

import portarr as pa
from examples import chat
from portarr.plugin import backend_of, dtype_of
from portarr_conformance import assert_close

DEVICES = ["numpy", "torch:cpu", "mlx", "jax:cpu:0"]
VOCABULARY, PROMPT, COUNT = 50, [3, 14, 15, 9, 26], 12
TEMPERATURE, TOP_K = 2.0, 8


@pytest.fixture(scope="module")
def theirs():
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 40, "vocab_size": VOCABULARY}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = LlamaConfig(
        **sizes, **heads, tie_word_embeddings=True, rms_norm_eps=1e-2, rope_theta=50.0
    )
    model = LlamaForCausalLM(config).requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(torch.normal(float(weight.ndim == 1), 0.2, weight.shape).bfloat16())
    return model


@pytest.fixture(scope="module")
def folder(theirs, tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    theirs.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def text(theirs):
    """The prompt, and what seed 7 samples after it with no cache and with JAX's generator."""
    tokens = [*PROMPT]
    for _ in range(COUNT):
        best, ids = theirs(torch.tensor([tokens])).logits[0, -1].topk(TOP_K)
        key = jax.random.fold_in(jax.random.key(7), len(tokens))
        tokens.append(int(ids[int(jax.random.categorical(key, best.numpy() / TEMPERATURE))]))
    return tokens


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("device", DEVICES)
def test_logits_over_a_cache_match_transformers(device, dtype, folder, theirs, text):
    model = pa.to_device(chat.load_model(folder), device, dtype=dtype)
    cache, step, found = chat.new_cache(model, 20), pa.compile(chat.forward), []
    for tokens in [PROMPT, *([token] for token in text[len(PROMPT) :])]:
        run = step if found else chat.forward
        logits, cache = run(model, cache, pa.to_device(np.int32(tokens), device))
        found.append(pa.to_device(logits, "numpy", dtype="float32"))
    assert dtype_of(logits) == dtype
    expected = theirs(torch.tensor([text])).logits[0, len(PROMPT) - 1 :]
    assert_close(np.stack(found), expected, rtol=0, atol=1e-4 if dtype == "float32" else 0.25)


def rounded(weight, bits):
    """Each row to 255 even steps, or each group to 16 of which the largest weight is the last."""
    groups = weight.reshape(
        len(weight), -1, weight.shape[1] if bits == 8 else gcd(32, weight.shape[1])
    )
    largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    step, low, high = (largest.abs() / 127, -127, 127) if bits == 8 else (largest / -8, -8, 7)
    return ((groups / step).round().clamp(low, high) * step).reshape(weight.shape)


@pytest.mark.parametrize(("device", "bits"), [("numpy", 8), *((device, 4) for device in DEVICES)])
def test_few_bits_match_transformers_with_rounded_weights(device, bits, folder, theirs):
    theirs = copy.deepcopy(theirs)
    for name, weight in theirs.named_parameters():
        if weight.ndim == 2:
            weight.copy_(rounded(weight, 8 if "embed" in name else bits))
    model = pa.to_device(chat.in_bits(chat.load_model(folder), bits), device, dtype="float32")
    prompt, last = pa.to_device((np.int32(PROMPT[:-1]), np.int32(PROMPT[-1:])), device)
    cache = chat.forward(model, chat.new_cache(model, 8), prompt)[1]
    logits = pa.to_device(pa.compile(chat.forward)(model, cache, last)[0], "numpy")
    assert_close(logits, theirs(torch.tensor([PROMPT])).logits[0, -1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_one_seed_samples_one_text(device, folder, text):
    model = pa.to_device(chat.load_model(folder), device)
    assert [*PROMPT, *chat.generate(model, PROMPT, COUNT, 7, TEMPERATURE, TOP_K)] == text
    assert [*PROMPT, *chat.generate(model, PROMPT, COUNT, 8, TEMPERATURE, TOP_K)] != text


@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
def test_decoding_is_captured_once_and_writes_the_cache_in_place(device, folder):
    model = pa.to_device(chat.load_model(folder), device)
    cache, key = chat.new_cache(model, 4), pa.random.key(0, device)
    tokens, programs, places = pa.to_device(np.int32([1]), device), set(), set()
    for _ in range(4):
        programs.add(chat.decode.program(model, cache, tokens, key, TEMPERATURE, TOP_K))
        tokens, cache = chat.decode(model, cache, tokens, key, TEMPERATURE, TOP_K)
        places.add(tuple(backend_of(x).memory(x) for x in pa.leaves(cache.layers)))
    assert len(programs) == len(places) == 1


def test_the_command_prints_the_greedy_answer_up_to_its_end(folder, theirs, capsys):
    words = {f"w{i}": i for i in range(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokens = prompt = tokenizer.encode(chat.PROMPT.format("w4 w8 why")).ids
    for _ in range(COUNT):
        tokens = [*tokens, int(theirs(torch.tensor([tokens])).logits[0, -1].argmax())]
    answer = tokens[len(prompt) :]
    last = max(set(answer) - {0, 4, 8}, key=answer.index)
    (folder / "tokenizer.json").write_text(
        tokenizer.to_str().replace(f'"w{last}"', f'"{chat.END}"')
    )
    chat.main(["--model", str(folder), "--top-k", "1", "w4 w8 why"])
    assert capsys.readouterr().out.split() == [f"w{i}" for i in answer[: answer.index(last)]] != []


@pytest.mark.parametrize(("option", "value"), [("--device", "nowhere"), ("--temperature", "0")])
def test_a_wrong_option_gets_one_line(option, value, capsys):
    with pytest.raises(SystemExit, match="1"):
        chat.main([option, value, "Why?"])
    assert value in capsys.readouterr().err
