import collections
import dataclasses
import datetime
import enum
import pathlib
import random
import threading

import jax
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from sklearn.ensemble import RandomForestClassifier

import portarr as pa
from portarr_conformance import assert_close


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


@dataclasses.dataclass(frozen=True)
class Config:
    lr: float = 0.1
    sizes: tuple = ()
    phase: Phase = Phase.WARM


@dataclasses.dataclass
class Run:
    w: object
    config: Config = Config()
    history: object = dataclasses.field(default_factory=list)
    best: object = None
    activation: object = np.tanh


def test_plain_values_come_back_as_they_were(path):
    values = [
        *(None, True, 2**80, -0.0, float("nan"), float("inf"), 0.1, 1j, "é\0\ud800", b"\xff"),
        *((1, [2.0]), {3}, frozenset("a"), collections.deque([1], 4), range(1, 9, 2)),
        *(
            {1: "a", "1": "b", (1, 2): None, None: 0},
            pathlib.Path("a/b"),
            datetime.date(2026, 1, 2),
        ),
        *(np.float32(0.1), np.int8(3), np.bool_(True), np.array([["a", "bc"]]), np.str_("s")),
        *(np.array(["a", None], object), np.array(["2020-01-01", "NaT"], "M8[ns]")),
    ]
    pa.save(str(path), values)
    assert repr(pa.load(path)) == repr(values)


@pytest.mark.parametrize("bits", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_generators_go_on_from_where_they_were(path, bits):
    rng = np.random.Generator(getattr(np.random, bits)(5))
    rng.spawn(2), rng.random(dtype=np.float32)
    legacy, python = np.random.RandomState(1), random.Random(1)
    legacy.normal(), python.gauss()
    pa.save(path, [rng, rng, legacy, python])
    fresh = np.random.default_rng(0)
    a, b, c, d = pa.load(path, [fresh, fresh, None, None])
    assert a is b is not fresh
    assert a.random(3, np.float32).tolist() == rng.random(3, np.float32).tolist()
    assert a.spawn(1)[0].random() == rng.spawn(1)[0].random()
    assert (c.normal(), d.gauss()) == (legacy.normal(), python.gauss())


def test_like_gives_classes_and_code_and_the_file_gives_values(path):
    saved = Run(np.ones(2), Config(0.5, (1, 2), Phase.MAIN), [0.9, {"loss": 0.5}], 0.5, np.sin)
    saved.added = "later"
    pa.save(path, saved)
    like = Run(torch.zeros(2))
    run = pa.load(path, like)
    assert (run.config, run.history, run.best) == (saved.config, saved.history, 0.5)
    assert (run.activation, run.added, run.w.tolist()) == (np.tanh, "later", [1, 1])
    assert (like.config, like.history, like.w.tolist()) == (Config(), [], [0, 0])
    assert not hasattr(like, "added")
    assert pa.device_of(run) == "torch:cpu"
    assert pa.device_of(pa.load(path, like, device="mlx")) == "mlx"

    bare = pa.load(path)
    assert (type(bare), type(bare["w"]), bare["activation"]) == (dict, np.ndarray, None)
    assert bare["config"] == {"lr": 0.5, "sizes": (1, 2), "phase": 2}


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        (collections.defaultdict(list, loss=[1.0]), collections.defaultdict(list)),
        (collections.Counter(a=2), collections.Counter(b=1)),
        (collections.deque([1, 2], 5), collections.deque(maxlen=5)),
        ([], [1, 2]),
        ({"a"}, {"b"}),
        ({Phase.MAIN: 1, Phase.WARM: 2}, {Phase.WARM: 0, Phase.MAIN: 0}),
    ],
)
def test_containers_of_values_take_the_files_contents(path, saved, fresh):
    pa.save(path, Run(np.ones(1), history=saved))
    history = pa.load(path, Run(np.ones(1), history=fresh)).history
    assert (type(history), history) == (type(saved), saved)


def test_ties_and_cycles_are_stored_once_and_come_back(path):
    w = np.ones(3)
    tree = {"a": w, "b": (w,)}
    tree["parent"] = tree
    pa.save(path, tree)
    assert list(safetensors.numpy.load_file(path)) == ["a"]
    untied = {"a": w, "b": (w.copy(),)}
    untied["parent"] = untied
    for out in (pa.load(path), pa.load(path, tree), pa.load(path, untied)):
        assert out["a"] is out["b"][0]
        assert out["parent"] is out


def test_a_tie_in_like_that_the_file_breaks(path):
    w = np.ones(1)
    pa.save(path, [w, w.copy()])
    first, second = pa.load(path, [w, w])
    assert first is second
    pa.save(path, [w, 2 * w])
    with pytest.raises(pa.CheckpointError, match="'0' and '1' differ"):
        pa.load(path, [w, w])


def test_awkward_names_and_arrays(path):
    arrays = [np.full((), i, ">f4") for i in range(6)]
    a, b, c, d, e, f = arrays
    tree = {"a.b": a, "a": {"b": b}, "__metadata__": c, 1: d, "1": e, "": f}
    tree["z"] = np.array([[1 + 2j], [3j]]).T
    tree["empty"] = np.zeros((0, 2))
    pa.save(path, tree)
    assert len(safetensors.numpy.load_file(path)) == 8
    assert_close(pa.load(path), tree, rtol=0, atol=0)
    assert_close(pa.load(path, pa.fmap(np.zeros_like, tree)), tree, rtol=0, atol=0)
    pa.save(path, a)
    assert pa.load(path).shape == pa.load(path, like=b).shape == ()


def test_other_tools_read_it(path):
    tree = {"layers": [{"w": torch.arange(6.0).reshape(2, 3).T.bfloat16()}], "n": torch.arange(3)}
    pa.save(path, tree)
    theirs = safetensors.torch.load_file(path)
    assert torch.equal(theirs["layers.0.w"], tree["layers"][0]["w"])
    assert theirs["n"].tolist() == [0, 1, 2]
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["format"] == "pt"  # without which transformers 4 refuses it


def test_a_value_that_cannot_be_stored_draws_one_warning(path):
    tree = {"w": np.ones(1), "lock": threading.Lock(), "other": object(), "f": lambda: 0}
    with pytest.warns(pa.LeftBehindWarning, match="'lock'.*'other'") as caught:
        pa.save(path, tree)
    assert len(caught) == 1
    assert "'f'" not in str(caught[0].message)
    with pytest.warns(pa.LeftBehindWarning, match=r"left out 'lock' \S+ 'other' \S+ so each"):
        assert pa.load(path, tree)["lock"] is tree["lock"]


def test_a_forest_that_keeps_likes_trees_says_so(path):
    x = np.arange(8.0)[:, None]
    saved, like = (RandomForestClassifier(2).fit(x, y) for y in (x[:, 0] > 3, x[:, 0] < 4))
    with pytest.warns(pa.LeftBehindWarning):
        pa.save(path, saved)
    with pytest.warns(pa.LeftBehindWarning, match=r"'estimators_\.0\.tree_'.*\.1\.tree_'"):
        pa.load(path, like)
    with pa.strict(), pytest.raises(pa.PortarrError, match="tree_"):
        pa.load(path, like)


def test_heavy_sharing_is_not_unfolded(path):
    def doubled(x):
        for _ in range(40):
            x = [x, x]
        return x

    out = round_trip(path, doubled({"w": np.ones(1), "n": 1}), doubled({"w": np.zeros(1), "n": 0}))
    for _ in range(40):
        assert out[0] is out[1]
        out = out[1]
    assert out == {"w": 1, "n": 1}
    with pytest.raises(pa.CheckpointError, match="not in the file"):
        round_trip(path, [1], doubled(np.ones(1)))


def test_a_table_too_long_for_the_header_becomes_a_tensor(path, monkeypatch):
    monkeypatch.setattr("portarr.checkpoint.file.HEADER_LIMIT", 5000)
    tree = {"portarr.0": np.ones(2), "losses": [i / 7 for i in range(1000)]}
    assert_close(round_trip(path, tree, {"portarr.0": np.zeros(2), "losses": []}), tree, rtol=0)
    with safetensors.safe_open(path, "numpy") as theirs:
        assert theirs.metadata()["portarr.version"] == "2"
        assert theirs.get_tensor("portarr.0").tolist() == [1, 1]
    with pytest.raises(pa.CheckpointError, match=r"its 100 arrays.*separate files"):
        pa.save(path, [np.ones(1) for _ in range(100)])
    path.write_bytes(path.read_bytes().replace(b"0.14285", b"0.14286"))
    with pytest.raises(pa.CheckpointError, match="damaged"):
        pa.load(path)


def test_a_mismatch_lists_every_path(path):
    pa.save(path, {"a": np.ones(2), "b": np.ones(2), "lr": Config(), "same": np.ones(1)})
    with pytest.raises(pa.CheckpointError) as caught:
        pa.load(path, {"a": np.ones(3), "c": np.ones(2), "lr": 0.1, "same": np.ones(1)})
    for part in (str(path), "'a' has shape (2,)", "(3,)", "'b' is an array", "'c' is", "'lr'"):
        assert part in str(caught.value)
    assert "'same'" not in str(caught.value)


def test_a_number_cannot_stand_for_code(path):
    pa.save(path, {"lr": lambda step: 1 / step})
    with pytest.raises(pa.CheckpointError, match=r"'lr'.*code"):
        pa.load(path, {"lr": 0.1})


def test_random_key_and_sharding_follow_like(path):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    tree = {"key": jax.random.key(3), "w": jax.device_put(np.arange(4, dtype="f4"), sharding)}
    pa.save(path, tree)
    out = pa.load(path, {**tree, "key": jax.random.key(0)})
    assert jax.random.bits(out["key"]) == jax.random.bits(tree["key"])
    assert (out["w"].sharding, out["w"].tolist()) == (sharding, [0, 1, 2, 3])
    assert pa.load(path)["key"].tolist() == [0, 3]


def test_narrowing_on_load_follows_the_rules_of_a_move(path):
    pa.save(path, [np.ones(1), np.ones(1)])
    with pytest.warns(pa.PrecisionWarning) as caught:
        pa.load(path, device="jax")
    assert len(caught) == 1
    pa.save(path, {"ids": np.array([2**40])})
    with pytest.raises(pa.CheckpointError, match="'ids' holds"):
        pa.load(path, device="jax")


def test_a_torch_run_resumes(path):
    def start(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = model[0].weight
        optimizer = torch.optim.Adam(model.parameters())
        return step(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))

    def step(model, optimizer, scheduler):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()
        return model, optimizer, scheduler

    run = step(*start(0))
    pa.save(path, run)
    resumed = step(*pa.load(path, start(1)))
    assert resumed[0][0].weight is resumed[0][1].weight
    assert_close(resumed[0].state_dict(), step(*run)[0].state_dict(), rtol=0, atol=0)

    pa.save(path, run[0].state_dict())
    with torch.device("meta"):
        empty = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    with pytest.raises(pa.CheckpointError, match="device="):
        pa.load(path, empty)
    filled = pa.load(path, empty, device="torch:cpu")
    assert filled[0].weight is filled[1].weight
    assert torch.equal(filled(torch.ones(2)), run[0](torch.ones(2)))


def round_trip(path, tree, like):
    pa.save(path, tree)
    return pa.load(path, like)


def test_hooks_and_functions_come_from_like(path):
    def make():
        return torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))

    saved, like, x = make(), make(), torch.ones(2)
    like.register_forward_hook(lambda module, args, kwargs, y: 2 * y, with_kwargs=True)
    assert torch.equal(round_trip(path, saved, like)(x), 2 * saved(x))
    like = {"config": {"lr": 0, "act": abs}, "log": print}
    out = round_trip(path, {"config": {"lr": 1}, "log": None}, like)
    assert out == {"config": {"lr": 1, "act": abs}, "log": print}


def test_a_state_dict_loads_back_into_its_module(path):
    saved, fresh = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    saved(torch.eye(2))
    pa.save(path, saved.state_dict())
    fresh.load_state_dict(pa.load(path, device="torch"))
    assert fresh.running_mean.tolist() == saved.running_mean.tolist()
    assert list(round_trip(path, saved, fresh.state_dict())) == list(saved.state_dict())


def test_frozen_parameters_come_back_as_saved(path):
    saved, like = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    saved.weight.requires_grad_(False), like.bias.requires_grad_(False)
    assert [p.requires_grad for p in round_trip(path, saved, like).parameters()] == [False, True]
    assert [p.requires_grad for p in like.parameters()] == [True, False]


def test_torch_state_is_matched_by_parameter_and_not_by_age(path):
    def run(order):
        params = [torch.nn.Parameter(torch.zeros(1)) for _ in order]
        optimizer = torch.optim.Adam(params)
        for i in order:
            params[i].grad = torch.ones(1)
            optimizer.step()
        return params, optimizer

    params, optimizer = round_trip(path, run([1, 0]), run([0, 1]))
    assert [optimizer.state[p]["step"].item() for p in params] == [1, 2]


def test_one_object_in_like_cannot_take_two_values(path):
    shared = Config()
    assert round_trip(path, [Config(1.0), Config(1.0)], [shared, shared]) == [Config(1.0)] * 2
    for saved, like in (([Config(1.0), Config(2.0)], shared), ([[1.0], [2.0]], [])):
        with pytest.raises(pa.CheckpointError, match="'0' and '1' differ"):
            round_trip(path, saved, [like, like])


def test_one_rule_cannot_stand_for_another(path):
    saved, like = (pa.optim.setup(rule, np.ones(1)) for rule in (pa.optim.AdamW(), pa.optim.Adam()))
    with pytest.raises(pa.CheckpointError, match="Adam in place of AdamW"):
        round_trip(path, saved, like)


def test_dotted_keys_match_plain_values_too(path):
    def nested(step):
        return {"a": {"w": np.ones(1), "step": step}}

    def dotted(step):
        return {"a.w": np.ones(1), "a.step": step}

    assert round_trip(path, nested(7), dotted(0)) == dotted(7)
    assert round_trip(path, dotted(7), nested(0)) == nested(7)


def test_keys_are_never_turned_to_text_in_like(path):
    saved = {datetime.date(2026, 1, 2): 1, pathlib.Path("a"): 2}
    assert round_trip(path, saved, {}) == saved
    with pytest.raises(pa.CheckpointError, match=r"Phase\.MAIN"):
        round_trip(path, {Phase.MAIN: 1}, {})


def test_minilm_loads_flat_and_into_a_nested_tree():
    file = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    theirs = safetensors.numpy.load_file(file)
    assert_close(pa.load(file), theirs, rtol=0, atol=0)
    like = {}
    for name, x in theirs.items():
        *parents, last = name.split(".")
        node = like
        for key in parents:
            node = node.setdefault(int(key) if key.isdigit() else key, {})
        node[last] = torch.empty(x.shape)
    like["encoder"]["layer"] = [like["encoder"]["layer"][i] for i in range(6)]
    bias = pa.load(file, like)["encoder"]["layer"][5]["output"]["dense"]["bias"]
    assert np.array_equal(bias.numpy(), theirs["encoder.layer.5.output.dense.bias"])


def test_distilgpt2_fills_a_module():
    import transformers

    name = "distilbert/distilgpt2"
    theirs = transformers.GPT2LMHeadModel.from_pretrained(name)
    like = pa.to_device(theirs, "torch:meta")
    with pytest.warns(pa.LeftBehindWarning, match=r"transformer\.h\.0\.attn\.bias"):
        model = pa.load(hf_hub_download(name, "model.safetensors"), like, device="torch")
    assert model.lm_head.weight is model.transformer.wte.weight
    ids = torch.tensor([[464, 3290, 318]])
    assert_close(model(ids).logits, theirs(ids).logits)
