import re

import pytest

import portarr as pa
from examples import digits
from portarr_conformance import assert_close


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "mlx", "jax:cpu:0", "toygpu"])
def test_it_reaches_97_percent(device, capsys):
    # Every backend follows the same curve, so half of the run is enough on all but one.
    digits.main([] if device == "numpy" else ["--device", device, "--epochs", "3"])
    *progress, last = capsys.readouterr().out.splitlines()
    assert all(line.startswith("epoch") for line in progress) and progress
    assert float(re.fullmatch(r"test accuracy: (\d\.\d\d)", last)[1]) >= 0.97


def test_a_run_resumed_on_another_device_goes_on_to_the_same_numbers(tmp_path):
    half, resumed, whole = (str(tmp_path / name) for name in ("half", "resumed", "whole"))
    digits.main(["--epochs", "1", "--save", half])
    digits.main(["--epochs", "2", "--resume", half, "--save", resumed, "--device", "torch:cpu"])
    digits.main(["--epochs", "2", "--save", whole])
    runs = [pa.load(path, like=digits.new_run("numpy")) for path in (resumed, whole)]
    assert_close(runs[0].params, runs[1].params, atol=1e-3)
    assert runs[0].epoch == 2
    assert runs[0].rng.random() == runs[1].rng.random()


@pytest.mark.parametrize("option", ["--device", "--resume"])
def test_a_wrong_option_gets_one_line(option, capsys):
    with pytest.raises(SystemExit, match="1"):
        digits.main([option, "nowhere"])
    assert "nowhere" in capsys.readouterr().err
