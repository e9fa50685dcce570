"""torch.export archives, saved policies of Stable-Baselines3, and healthy files that are not read."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from torch import nn

import policyport
from tests.policies.formulas import Formula, assert_acts_like
from tests.support import assert_same_action, open_facts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = np.random.default_rng(0).normal(size=(3, 4)).astype("f4")


def _network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.LogSigmoid(), nn.Linear(6, 2)).eval()


@pytest.mark.parametrize("rows", [1, 2, None])
def test_an_exported_program(rows, tmp_path):
    network, sizes = _network(), None if rows else ({0: torch.export.Dim("rows")},)
    program = torch.export.export(network, (torch.zeros(rows or 2, 4),), dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "policy.pt2")
    policyport.export(program if rows == 1 else tmp_path / "policy.pt2", tmp_path / "out", to=["tflite"])
    assert_acts_like(tmp_path / "out", network, ROWS)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"use_pickle": false', b'"use_pickle": true'),
        (b"Symbol(", b"print("),
        (b"torch.ops.aten.linear.default", b"torch.load"),
    ],
)
def test_an_exported_program_that_could_run_code_needs_trust(old, new, tmp_path):
    program = torch.export.export(
        _network(), (torch.zeros(2, 4),), dynamic_shapes=({0: torch.export.Dim("n")},)
    )
    torch.export.save(program, tmp_path / "sound.pt2")
    with zipfile.ZipFile(tmp_path / "sound.pt2") as sound, zipfile.ZipFile(tmp_path / "odd.pt2", "w") as odd:
        for name in sound.namelist():
            odd.writestr(name, sound.read(name).replace(old, new))
    with pytest.raises(policyport.InputError, match="--trust"):
        policyport.export(tmp_path / "odd.pt2", tmp_path / "out")


def test_torchscript_inside_a_module(tmp_path):
    module = Formula(lambda x, inner: inner(x * 2).tanh(), torch.jit.script(_network()))
    policyport.export(module, tmp_path, obs_shape=(4,))
    assert_acts_like(tmp_path, module, ROWS)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        (sb3.PPO, "Pendulum-v1"),
        (sb3.DQN, "CartPole-v1"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                *((kind, "Pendulum-v1") for kind in (sb3.SAC, sb3.TD3, sb3_contrib.TQC, sb3_contrib.CrossQ)),
                (sb3_contrib.QRDQN, "CartPole-v1"),
                (sb3_contrib.RecurrentPPO, "Pendulum-v1"),
            )
        ),
    ],
)
def test_a_saved_policy_needs_no_trust(algorithm, env, tmp_path):
    model = algorithm("MlpLstmPolicy" if algorithm is sb3_contrib.RecurrentPPO else "MlpPolicy", env, seed=0)
    model.policy.save(tmp_path / "policy.pth")
    policyport.export(tmp_path / "policy.pth", tmp_path / "out", normalizer=False)
    rows = ROWS[:, : model.observation_space.shape[0]]
    assert_same_action(
        policyport.load(tmp_path / "out").predict(rows)[0], model.predict(rows, deterministic=True)[0]
    )


def test_the_statistics_of_another_run_are_not_built_in(tmp_path):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    other = VecNormalize(make_vec_env("Pendulum-v1"))
    other.obs_rms.mean += 3
    other.save(tmp_path / "vecnormalize.pkl")
    model = sb3.A2C("MlpPolicy", "Pendulum-v1", seed=0).learn(5)
    model.save(tmp_path / "plain")
    assert "Did not use" in policyport.export(tmp_path / "plain.zip", tmp_path / "out").notes[0]
    rows = ROWS[:, :3]
    assert_same_action(
        policyport.load(tmp_path / "out").predict(rows)[0], model.predict(rows, deterministic=True)[0]
    )
    sb3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=20, seed=0).learn(5).save(tmp_path / "plain")
    assert open_facts(tmp_path / "plain.zip", tmp_path / "out") == {"normalizer": False}
    with pytest.raises(policyport.InputError, match="does not fit the last observation"):
        policyport.export(tmp_path / "plain.zip", tmp_path / "out", normalizer=tmp_path / "vecnormalize.pkl")
    sb3.SAC("MlpPolicy", other, buffer_size=20).learn(50).save(tmp_path / "plain")
    other.save(tmp_path / "vecnormalize.pkl")
    assert not policyport.export(tmp_path / "plain.zip", tmp_path / "out").warnings


@pytest.mark.parametrize(
    ("members", "named"),
    [
        ({"data": "{}", "parameters": "", "parameter_list": "[]"}, "Stable Baselines 2"),
        ({"data": json.dumps({"policy_class": {"__module__": "sbx.sac.policies"}}), "policy.pth": ""}, "SBX"),
        (b"\x80\x04\x8c\x0ejax._src.array\x8c\x12_reconstruct_array\x93.", "JAX"),
        (pickle.dumps({"weights": np.ones(3)}), "a whole pickle"),
    ],
)
def test_a_healthy_file_of_another_kind_is_named(members, named, tmp_path):
    if isinstance(members, bytes):
        (tmp_path / "agent").write_bytes(members)
    else:
        with zipfile.ZipFile(tmp_path / "agent", "w") as archive:
            for name, text in members.items():
                archive.writestr(name, text)
    with pytest.raises(policyport.InputError, match=named) as caught:
        policyport.export(tmp_path / "agent", tmp_path / "out")
    assert "damaged" not in str(caught.value)


def test_bytecode_of_another_python_is_refused_with_or_without_trust():
    import cloudpickle

    from policyport.files.pickles import check_bytecode

    check_bytecode(cloudpickle.dumps(nn.ReLU), "a class by its name", "3.1")
    with pytest.raises(policyport.InputError, match=r"Python 3\.1,"):
        check_bytecode(cloudpickle.dumps(lambda: 0), "a function", "3.1")
