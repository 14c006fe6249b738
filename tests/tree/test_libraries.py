"""Real objects from real libraries."""

import copy

import jax
import jax.numpy as jnp
import ml_dtypes
import mlx.core as mx
import mlx.nn
import numpy as np
import optax
import pytest
import scipy.sparse
import torch
from jax.experimental import sparse
from sklearn.linear_model import LogisticRegression

import portarr as pa
from portarr_conformance import assert_close


def torch_run():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    )
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def train(model, optimizer, scheduler, steps):
    x = torch.arange(32.0).reshape(8, 4).sin().to(model[0].weight.dtype)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
        scheduler.step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize(
    "move",
    [
        lambda run: pa.to_device(run, "torch:cpu", copy=True),
        lambda run: pa.to_device(run, "torch:cpu", dtype=torch.float64),
        lambda run: pa.fmap(lambda x: x.clone(), run[::-1])[::-1],
    ],
)
def test_module_optimiser_and_scheduler_go_on_training_together(move, before):
    run, unbroken = torch_run(), torch_run()
    train(*run, before)
    snapshot = copy.deepcopy([run[0].state_dict(), run[1].state_dict(), run[2].state_dict()])
    model, optimizer, scheduler = move(run)
    assert model[0].weight is model[2].weight is optimizer.param_groups[0]["params"][0]
    assert all(type(p) is torch.nn.Parameter for p in model.parameters())
    assert [p.requires_grad for p in model.parameters()] == [True, False, True, True, True]
    assert scheduler.optimizer is optimizer
    train(model, optimizer, scheduler, 3)
    train(*unbroken, before + 3)
    assert_close(model.state_dict(), unbroken[0].state_dict(), atol=1e-4)
    assert optimizer.param_groups[0]["lr"] == 0.1 / 2 ** (before + 3)
    assert_close([run[0].state_dict(), run[1].state_dict()], snapshot[:2], rtol=0, atol=0)
    assert run[2].state_dict() == snapshot[2]


def test_a_cast_keeps_step_counts_and_moves_gradients():
    run = torch_run()
    train(*run, 1)
    model, optimizer, _ = pa.to_device(run, "torch", dtype="bfloat16")
    state = optimizer.state[model[0].weight]
    assert (state["step"].dtype, state["exp_avg"].dtype) == (torch.float32, torch.bfloat16)
    assert torch.equal(model[0].weight.grad, run[0][0].weight.grad.bfloat16())


def test_plain_tensors_in_an_optimiser_stay_leaves():
    w = torch.ones(2, requires_grad=True)
    moved, optimizer = pa.to_device((w, torch.optim.SGD([w], lr=1)), "torch", dtype="float64")
    moved.sum().backward()
    optimizer.step()
    assert (moved.tolist(), w.tolist()) == ([0, 0], [1, 1])


def test_a_module_keeps_its_backend_and_its_state_dict_keeps_ties():
    model = torch_run()[0]
    with pytest.raises(pa.DeviceError, match=r"Sequential at 'model'.*state_dict\(\)"):
        pa.to_device({"model": model}, "numpy")
    state = pa.to_device(model.state_dict(), "jax")
    assert state["0.weight"] is state["2.weight"]
    assert state._metadata == model.state_dict()._metadata


def test_module_paths_are_torchs_own():
    model = torch.nn.TransformerEncoderLayer(4, 2, 8)
    paths = []
    pa.fmap_with_path(lambda path, x: paths.append(path) or x, model)
    assert paths == list(model.state_dict())


def test_recurrent_and_parametrised_modules():
    x = torch.ones(3, 2)
    normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    for module in (torch.nn.LSTM(2, 2), normed):
        wide = pa.to_device(module, "torch", dtype="float64")
        assert_close(module(x), wide(x.double()))


def test_compiled_modules_run_their_new_weights():
    wrapped, in_place = torch.compile(torch.nn.Linear(2, 2), backend="eager"), torch.nn.Linear(2, 2)
    in_place.compile(backend="eager")
    for module in (wrapped, in_place):
        assert module(torch.ones(2)).any()
        assert not pa.fmap(torch.zeros_like, module)(torch.ones(2)).any()


def test_gradient_hooks_survive_a_cast():
    w = torch.nn.Parameter(torch.ones(1))
    w.register_hook(lambda grad: 3 * grad)
    moved = pa.to_device(w, "torch", dtype="float64")
    moved.sum().backward()
    assert moved.grad.tolist() == [3]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_scripted_module_is_reported():
    with pytest.warns(DeprecationWarning):
        module = torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2))
    with pytest.warns(pa.LeftBehindWarning, match="'0'"):
        pa.to_device([module], "torch", dtype="float64")


def test_only_the_very_same_view_is_a_tie():
    w = torch.ones(2, 2, dtype=torch.complex64)
    assert len(pa.leaves([w, w.detach(), w.view(2, 2)])) == 1
    assert len(pa.leaves([w, w.T, w[0], w.conj(), w.T])) == 4
    without_memory = [torch.empty(0), torch.empty(0), *(w.to("meta") for _ in range(2))]
    assert len(pa.leaves(without_memory)) == 4


def test_torch_named_results():
    out = pa.to_device(torch.ones(2, 2).max(0), "torch", dtype="float16")
    assert (out.values.dtype, out.indices.dtype) == (torch.float16, torch.int64)


def test_mlx_module():
    model = mlx.nn.Sequential(mlx.nn.Linear(2, 2), mlx.nn.Linear(2, 2))
    model.layers[1].weight = model.layers[0].weight
    model.freeze(keys="bias")
    half = pa.to_device(model, "mlx", dtype=mx.float16)
    assert half.layers[0].weight is half.layers[1].weight
    assert half(mx.ones(2, mx.float16)).dtype == mx.float16
    assert list(half.trainable_parameters()["layers"][0]) == ["weight"]
    half.unfreeze()
    assert list(model.trainable_parameters()["layers"][0]) == ["weight"]
    assert model.layers[0].weight.dtype == mx.float32
    with pytest.raises(pa.DeviceError, match=r"parameters\(\)"):
        pa.to_device(model, "numpy")


def test_optax_state_there_and_back():
    rule, params = optax.adamw(0.1), {"w": jnp.ones(2)}
    _, state = rule.update(params, rule.init(params), params)
    there = pa.to_device((rule, state), "torch")
    assert there[1][0].count.dtype == torch.int32
    back = pa.to_device(there, "jax")[1]
    assert_close(rule.update(params, back, params), rule.update(params, state, params), rtol=0)


def test_random_key():
    key = jax.random.key(7)
    for copied in (None, True):
        moved = pa.to_device([key], "jax:cpu:1", dtype="float16", copy=copied)[0]
        assert pa.device_of(moved) == "jax:cpu:1"
        assert jax.random.bits(moved).item() == jax.random.bits(key).item()
    assert "key<fry>" in pa.summary(key)
    with pytest.raises(pa.DeviceError, match=r"'rng' is a random key.*key_data"):
        pa.to_device({"rng": key}, "numpy")


def test_transformers_batches_and_outputs():
    from transformers import BatchEncoding
    from transformers.modeling_outputs import BaseModelOutput

    batch = pa.to_device(BatchEncoding({"input_ids": np.ones((1, 2), np.int64)}), "torch")
    assert (type(batch), type(batch.input_ids)) == (BatchEncoding, torch.Tensor)
    output = BaseModelOutput(last_hidden_state=torch.ones(2), hidden_states=(torch.zeros(2),))
    assert len(pa.leaves(output, ties=False)) == 2
    out = pa.to_device(output, "numpy")
    assert out.last_hidden_state is out["last_hidden_state"] is out[0]
    assert (type(out), type(out.hidden_states[0])) == (BaseModelOutput, np.ndarray)
    assert out.attentions is None


def test_fitted_estimator_with_string_labels():
    x = np.array([[0.0], [1], [10], [11]])
    model = LogisticRegression().fit(x, ["low", "low", "high", "high"])
    there = pa.to_device(model, "torch")
    assert type(there.coef_) is torch.Tensor
    assert there.classes_ is model.classes_
    assert pa.to_device(there, "numpy").predict(x).tolist() == ["low", "low", "high", "high"]


@pytest.mark.parametrize(
    ("make", "meaning"),
    [
        (lambda: np.ma.masked_array(np.eye(2, dtype="f4"), np.eye(2)), lambda x: x.mask),
        (lambda: scipy.sparse.csr_array(np.eye(2, dtype="f4")), lambda x: x.toarray()),
        (lambda: torch.eye(2).to_sparse(), lambda x: x.indices()),
        (lambda: sparse.BCOO.fromdense(jnp.eye(2)), lambda x: x.todense()),
    ],
)
def test_sparse_and_masked_arrays_are_kept_whole_or_refused(make, meaning, tmp_path):
    x = make()
    for options in ({"copy": True}, {"dtype": "float32"}):
        out = pa.to_device({"x": x}, pa.device_of(x), **options)["x"]
        assert type(out) is type(x)
        assert meaning(out).tolist() == meaning(x).tolist()
    with pytest.raises(pa.DeviceError, match=r"'x' is a (sparse|masked)"):
        pa.to_device({"x": x}, "mlx")
    with pytest.raises(pa.CheckpointError, match=r"'x' is a (sparse|masked)"):
        pa.save(tmp_path / "file", {"x": x})


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(1, 1), torch.ones(2, 1)], False)
    for source in (packed, pa.to_device(packed, "numpy")):
        moved, theirs = pa.to_device(source, "torch:meta"), packed.to("meta")
        assert [x.device for x in moved] == [x.device for x in theirs]
        assert (moved.batch_sizes.tolist(), pa.device_of(moved)) == ([2, 1], "torch:meta")


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in ("Adam", "NAdam", "Adagrad", "ASGD")), ("Adam", {"fused": True})],
)
def test_step_counts_go_where_torch_would_make_them(name, options):
    def stepped(device):
        w = torch.nn.Parameter(torch.ones(2, device=device))
        w.grad, optimizer = torch.ones_like(w), getattr(torch.optim, name)([w], **options)
        optimizer.step()
        return optimizer

    def places(optimizer):
        return {key: x.device.type for key, x in next(iter(optimizer.state.values())).items()}

    moved = pa.to_device(stepped("cpu"), "torch:meta")
    assert pa.device_of(moved) == "torch:meta"
    if options or name == "ASGD":  # which cannot step on meta
        assert set(places(moved).values()) == {"meta"}
    else:
        assert places(moved) == places(stepped("meta"))
        assert next(iter(moved.state.values()))["step"].item() == 1


@pytest.mark.parametrize("source", ["numpy", "torch", "jax"])
def test_a_cast_widens_8_bit_floats(source):
    x = pa.to_device(np.array([0.5, -448], ml_dtypes.float8_e4m3fn), source)
    with pytest.raises(pa.DeviceError, match="pass dtype='float32'"):
        pa.to_device(x, "mlx")
    for target in (source, "mlx"):
        wide = pa.to_device(pa.to_device(x, target, dtype="float32"), "numpy")
        assert (wide.dtype, wide.tolist()) == (np.float32, [0.5, -448])
