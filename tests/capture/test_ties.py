"""Equal values in a sort: their order is asked about only where it changes the action."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import policyport
from tests.policies.formulas import Formula, Walk, assert_acts_like

GRID = np.random.default_rng(0).integers(-2, 3, (100, 20)).astype("f4")


class Nearest(torch.nn.Module):
    def forward(self, x):
        return x.gather(1, x.abs().topk(3, largest=False).indices)


@pytest.mark.parametrize(
    ("module", "op"),
    [
        (Nearest(), "topk"),
        (torch.jit.script(Nearest()), "topk"),
        (Formula(lambda x: x.argsort(descending=True)[:, 0]), "sort"),
        (Formula(lambda x: x.kthvalue(4).indices), "kthvalue"),
        (Formula(lambda x: x.median(1).indices), "median"),
    ],
)
def test_an_order_that_changes_the_action_is_asked_about(module, op, tmp_path):
    with pytest.raises(policyport.MissingFacts, match=f"how {op}.*stable=True") as asked:
        policyport.export(module, tmp_path, obs_shape=20)
    assert asked.value.facts == {"any_tie_order": "true"}


def test_any_order_is_that_of_the_stable_sort(tmp_path):
    env = Walk(spaces.Box(-2, 2, (20,), np.int32), spaces.Box(-2, 2, (3,)))
    nearest = torch.nn.Sequential(Formula(lambda x: x.float()), Nearest())
    with pytest.raises(policyport.InputError, match="topk"):
        policyport.export(nearest, tmp_path, env=env, settings={"any_tie_order": False})
    policyport.export(nearest, tmp_path, env=env, to=["c"], settings={"any_tie_order": True})
    stable = Formula(lambda x: x.gather(1, x.abs().argsort(stable=True)[:, :3]).float())
    assert_acts_like(tmp_path, stable, GRID.astype("i4"))


def test_an_order_that_changes_nothing_is_not_asked_about(tmp_path):
    def formula(x):
        largest = x.gather(1, x.topk(3).indices)
        return torch.cat([largest, x.sort().values, x.argsort(stable=True), x.median(1, True).values], 1)

    assert not policyport.export(Formula(formula), tmp_path, obs_shape=20).warnings
    assert_acts_like(tmp_path, Formula(formula), GRID)
