"""A small random ResNet, against torch's own layers."""

import copy
import re

import jax
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import portarr as pa
from examples import resnet
from portarr import optim
from portarr_conformance import assert_close

DEVICES = ["numpy", "torch:cpu", "mlx", "jax:cpu:0"]
IMAGES = np.random.default_rng(0).standard_normal((4, 3, 24, 24), np.float32)
LABELS = np.int32([0, 1, 1, 0])


class Block(nn.Module):
    def __init__(self, given, made):
        super().__init__()
        self.conv1 = nn.Conv2d(given, made, 3, made // given, 1, bias=False)
        self.conv2 = nn.Conv2d(made, made, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(made), nn.BatchNorm2d(made)
        shortcut = nn.Conv2d(given, made, 1, 2, bias=False), nn.BatchNorm2d(made)
        self.downsample = nn.Sequential(*shortcut * (made != given))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


class ResNet(nn.Module):
    def __init__(self, widths, depth, classes):
        super().__init__()
        self.conv1 = nn.Conv2d(3, widths[0], 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(widths[0])
        self.blocks = []
        for i, (given, made) in enumerate(zip([widths[0], *widths], widths, strict=False), 1):
            blocks = [Block(given, made), *(Block(made, made) for _ in range(depth - 1))]
            self.add_module(f"layer{i}", nn.Sequential(*blocks))
            self.blocks += blocks
        self.fc = nn.Linear(widths[-1], classes)

    def forward(self, x, dropout=1):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(nn.Sequential(*self.blocks)(x).mean((2, 3)) * dropout)


@pytest.fixture(scope="module")
def theirs():
    torch.manual_seed(0)
    model = ResNet([4, 8], 1, 2)
    for name, x in model.state_dict().items():
        if x.ndim == 1:
            x.uniform_(*((0.5, 1.5) if name.endswith(("var", "weight")) else (-0.5, 0.5)))
    return model.eval()


@pytest.fixture(scope="module")
def weights(theirs, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("resnet") / "model.safetensors")
    pa.save(path, dict(theirs.state_dict()))
    return path


@pytest.mark.parametrize("device", DEVICES)
def test_logits_match_torch(device, theirs, weights):
    params, statistics = pa.to_device(resnet.load_weights(weights), device)
    logits = resnet.infer(params, statistics, pa.to_device(IMAGES, device))
    assert_close(logits, theirs(torch.from_numpy(IMAGES)).detach(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_training_follows_torch(device, theirs, weights):
    model = copy.deepcopy(theirs).train()
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    params, statistics = pa.to_device(resnet.load_weights(weights), device)
    state = optim.setup(optim.SGD(lr=0.1, momentum=0.9), params)
    for seed in range(3):
        kept = np.array(jax.random.bernoulli(jax.random.key(seed), 1 - resnet.DROPOUT, (4, 8)))
        logits = model(torch.from_numpy(IMAGES), torch.from_numpy(kept) / (1 - resnet.DROPOUT))
        expected = nn.functional.cross_entropy(logits, torch.from_numpy(LABELS).long())
        sgd.zero_grad()
        expected.backward()
        sgd.step()
        batch = *pa.to_device((IMAGES, LABELS), device), pa.random.key(seed, device)
        params, statistics, state, value = resnet.descend(params, statistics, state, *batch)
        assert_close(value, expected.detach(), atol=1e-4)
    for name, x in (params | statistics).items():
        assert_close(x, model.state_dict()[name], atol=1e-4, note=name)


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    for name, tint in {"blue": (0, 0, 120), "red": (120, 0, 0)}.items():
        (tmp_path / name).mkdir()
        for i in range(5):
            pixels = rng.integers(0, 120, (30, 30 + 3 * i, 3)) + tint
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / name / f"{i}.png")
    return tmp_path


def test_a_run_resumed_on_other_backends_has_the_same_losses(weights, folder, capsys):
    def run(*args):
        resnet.main([*map(str, ["--weights", weights, "--size", 24, "--batch", 4, *args])])
        return capsys.readouterr().out

    def losses(*args):
        return [*map(float, re.findall(r"loss (\S+)", run("--train", folder, *args)))]

    saved, parts = folder / "run.safetensors", []
    for i, device in enumerate(DEVICES):
        start = ["--resume", saved] if i else ["--seed", 3]
        parts += losses("--device", device, "--steps", 10 * (i + 1), "--save", saved, *start)
    assert len(parts) == 40
    assert_close(np.array(parts), losses("--steps", 40, "--seed", 3), rtol=0, atol=1e-4)
    lines = run("--resume", saved, folder / "red/0.png", folder / "blue/0.png")
    assert re.findall(r": \S+% (\w+)", lines) == ["red", "blue"]


@pytest.mark.parametrize("option", ["--device", "--train", "--resume"])
def test_a_wrong_option_gets_one_line(option, weights, capsys):
    with pytest.raises(SystemExit, match="1"):
        resnet.main(["--weights", weights, option, "nowhere", "cat.jpg"])
    assert "nowhere" in capsys.readouterr().err
