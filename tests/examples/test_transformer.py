import functools
import re

import pytest
import torch

import portarr as pa
from benchmarks.by_hand import in_torch
from examples import transformer
from portarr_conformance import assert_close


def test_a_run_that_moves_to_torch_follows_one_on_torch_alone(capsys):
    transformer.main(["--steps", "5"])
    out = capsys.readouterr().out
    steps = re.findall(r"on (\S+): loss (\S+); on torch:cpu alone (\S+)", out)
    assert [device for device, _, _ in steps] == ["numpy"] * 5 + ["torch:cpu"] * 5
    assert all(abs(float(moved) - float(alone)) < 1e-3 for _, moved, alone in steps)
    assert float(steps[-1][1]) < float(steps[0][1]) - 0.2
    assert "embeddings still tied: True" in out


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "mlx", "jax:cpu:0", "toygpu"])
def test_compiled_steps_have_the_losses_of_torchs_own(device):
    params = transformer.new_params(width=64, depth=1)
    run = transformer.new_run(params, device, lr=1e-2)
    batch = [x[:2] for x in transformer.batch(transformer.ZEN, run.rng)]
    rule = functools.partial(torch.optim.AdamW, lr=1e-2)
    theirs = in_torch.step(in_torch.transformer_loss, rule, params, batch, "cpu", jit=False)
    for _ in range(4):
        assert_close(transformer.step(run, *pa.to_device(batch, device)), theirs(), rtol=1e-4)
    assert run.params["embed"] is run.params["head"]


@pytest.mark.parametrize(("option", "value"), [("--then", "nowhere"), ("--steps", "0")])
def test_a_wrong_option_is_refused_before_any_training(option, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        transformer.main([option, value])
    out, err = capsys.readouterr()
    assert not out and value in err
