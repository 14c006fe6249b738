"""Models as the Hub has them: a folder, an index and shards."""

import json

import pytest
import safetensors.torch
import torch
import transformers

import portarr as pa
from portarr_conformance import assert_close

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for name, value in (("a", 1.0), ("b", 2.0)):
        safetensors.torch.save_file({f"{name}.w": torch.tensor([value])}, folder / f"{name}.bin")
    write_index(folder, "b.bin")
    return folder


def write_index(folder, second, encoding="utf-8", newline="\n"):
    text = json.dumps({"weight_map": {"a.w": "a.bin", "b.w": second}}, indent=2)
    (folder / INDEX).write_text(text, encoding, newline=newline)


@pytest.mark.parametrize(("size", "files"), [("2kB", range(3, 99)), ("1GB", [1])])
def test_a_folder_that_transformers_wrote(tmp_path, size, files):
    config = transformers.GPT2Config(vocab_size=40, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    theirs = transformers.GPT2LMHeadModel(config).eval()
    theirs.save_pretrained(tmp_path, max_shard_size=size)
    assert len(list(tmp_path.glob("*.safetensors"))) in files
    model = pa.load(tmp_path, pa.to_device(theirs, "torch:meta"), device="torch")
    assert model.lm_head.weight is model.transformer.wte.weight
    ids = torch.tensor([[4, 3, 18]])
    assert_close(model(ids).logits, theirs(ids).logits, rtol=0, atol=0)
    assert_close(pa.load(tmp_path), dict(sorted(theirs.named_parameters())), rtol=0, atol=0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_as_windows_saves_it(folder, encoding):
    write_index(folder, ".\\b.bin", encoding, "\r\n")
    assert pa.load(folder / INDEX) == {"a.w": 1, "b.w": 2}


def test_files_may_be_links_as_in_the_hubs_cache(folder):
    for file in list(folder.iterdir()):
        file.symlink_to(file.rename(folder.parent / f"blob-{file.stem}"))
    assert pa.load(folder / INDEX) == pa.load(folder) == {"a.w": 1, "b.w": 2}


def test_a_shard_outside_the_folder(folder):
    outside = (folder / "b.bin").rename(folder.parent / "b.bin")
    for name in ("../b.bin", "..\\b.bin", str(outside), "C:b.bin"):
        write_index(folder, name)
        with pytest.raises(pa.CheckpointError, match="outside its folder"):
            pa.load(folder)


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 68\n"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("b.bin", None, "missing the shard b.bin"),
        ("b.bin", POINTER, r"b\.bin.*Git LFS pointer"),
        (INDEX, POINTER, "Git LFS pointer"),
        (INDEX, None, "no safetensors file or index"),
        (INDEX, '{"weight_map": {"a.w": "a.bin"', "not valid JSON"),
        (INDEX, '{"model_type": "gpt2"}', 'no "weight_map"'),
        (INDEX, '{"weight_map": {"a.w": 1}}', 'no "weight_map"'),
        (INDEX, '{"weight_map": {"a.w": "b.bin"}}', r"'a\.w' is not in b\.bin"),
    ],
)
def test_a_broken_download_says_what_is_wrong(folder, name, text, message):
    (folder / name).unlink() if text is None else (folder / name).write_text(text)
    with pytest.raises(pa.CheckpointError, match=message):
        pa.load(folder)


def test_one_shard_is_not_taken_for_the_model(folder):
    (folder / INDEX).unlink()
    (folder / "a.bin").rename(folder / "model-00001-of-00002.safetensors")
    with pytest.raises(pa.CheckpointError, match="download the index"):
        pa.load(folder)


@pytest.mark.parametrize("index", [True, False])
def test_a_folder_with_two_saves_names_both(tmp_path, index):
    shard = "model-00001-of-00001.safetensors"
    for name, value in ("model.safetensors", 1.0), (shard, 2.0):
        safetensors.torch.save_file({"w": torch.tensor([value])}, tmp_path / name)
    if index:
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(pa.CheckpointError, match="holds both") as caught:
        pa.load(tmp_path)
    assert {"model.safetensors", INDEX if index else shard} <= {
        word.strip(",") for word in str(caught.value).split()
    }
    assert_close(pa.load(tmp_path / shard), {"w": [2.0]})
