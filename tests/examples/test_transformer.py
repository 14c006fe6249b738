import re

from examples import transformer


def test_a_run_that_moves_to_torch_follows_one_on_torch_alone(capsys):
    transformer.main(["--steps", "5"])
    out = capsys.readouterr().out
    steps = re.findall(r"on (\S+): loss (\S+); on torch:cpu alone (\S+)", out)
    assert [device for device, _, _ in steps] == ["numpy"] * 5 + ["torch:cpu"] * 5
    assert all(abs(float(moved) - float(alone)) < 1e-3 for _, moved, alone in steps)
    assert float(steps[-1][1]) < float(steps[0][1]) - 0.2
    assert "embeddings still tied: True" in out
