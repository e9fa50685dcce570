"""Plain Python functions of PyTorch's modules."""

import copy
import functools
import threading

import numpy as np
import pytest
import torch
from torch import nn

import policyport
from policyport import InputError
from tests.policies.modules import mlp
from tests.support import names_of

pytestmark = pytest.mark.slow
ROWS = torch.linspace(-2, 2, 12).reshape(4, 3)
NETWORK, FEATURES = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2)), None


def by_global(obs):
    return NETWORK(obs).tanh()


def by_arguments(net, obs, *, scale, shift=ROWS[0]):
    return net(obs - shift) * scale


class Agent:
    def __init__(self, net):
        self.parts, self.lock, self.last_action = {"actor": [net]}, threading.Lock(), None
        self.critic = nn.LazyLinear(1)  # which could not be exported

    def scores(self, obs):
        return self.parts["actor"][0](obs)

    @torch.no_grad()
    def act(self, obs):
        self.last_action = self.scores(obs).tanh()
        return self.last_action


def by_hook(net):
    def keep(layer, given, output):
        global FEATURES
        FEATURES = output

    net[1].register_forward_hook(keep)
    return lambda obs: net(obs) + FEATURES[:, :2]


FUNCTIONS = {
    "global": lambda net: by_global,
    "partial": lambda net: functools.partial(by_arguments, net, scale=nn.Parameter(torch.tensor(2.0))),
    "method": lambda net: Agent(net).act,
    "closure and hook": by_hook,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_acts_in_eval_mode_and_its_modules_stay_as_they_were(name, tmp_path):
    net = NETWORK if name == "global" else copy.deepcopy(NETWORK)
    function = FUNCTIONS[name](net.train())
    policyport.export(function, tmp_path, obs_shape=(3,))
    assert net.training and net[1].num_batches_tracked == 0
    assert getattr(getattr(function, "__self__", None), "last_action", None) is None
    net.eval()
    exported = policyport.load(tmp_path)
    np.testing.assert_allclose([exported.act(x) for x in ROWS.numpy()], function(ROWS).detach(), atol=1e-5)


def test_a_variable_that_it_assigns_to_becomes_state(tmp_path):
    cell, hidden = nn.GRUCell(3, 2), torch.zeros(1, 2)

    def act(obs):
        nonlocal hidden
        hidden = cell(obs, hidden)
        return hidden

    policyport.export(act, tmp_path, obs_shape=(3,))
    assert names_of(tmp_path, "inputs") == ["obs", "state_hidden"] and not hidden.any()
    exported = policyport.load(tmp_path)
    for row in ROWS:
        np.testing.assert_allclose(exported.act(row.numpy()), act(row[None])[0].detach(), atol=1e-5)


def test_memory_in_a_list_is_refused(tmp_path):
    net, seen = mlp(3, 2), []

    def act(obs):
        seen.append(obs)
        return net(obs) * len(seen)

    with pytest.raises(InputError, match=r"keeps memory in .*seen"):
        policyport.export(act, tmp_path, obs_shape=(3,))


def test_a_call_tells_the_library_of_a_function_that_holds_nothing(tmp_path):
    pytest.importorskip("jax")
    policyport.export(lambda obs: obs.clamp(-1, 1), tmp_path, obs_shape=(3,))
    assert policyport.load(tmp_path).act([-2, 0.5, 3]).tolist() == [-1, 0.5, 1]


def test_a_fault_gets_no_advice_for_jax(tmp_path):
    pytest.importorskip("jax")
    net = mlp(5, 2)
    with pytest.raises(
        InputError, match=r"(?s)fails on a batch of float32.*test_torch_function.py.*--obs-shape"
    ):
        policyport.export(lambda obs: net(obs), tmp_path, obs_shape=(3,))
