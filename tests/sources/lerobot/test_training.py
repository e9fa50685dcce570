"""Policies that LeRobot has trained: the tutorial, and lower precision by the return."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import policyport
from tests.sources.lerobot.policies import SCENE, STATE, trained
from tests.tutorials import follow

EXAMPLE = Path(__file__).parents[3] / "examples/lerobot"


@pytest.mark.xdist_group("example")
def test_the_tutorial_goes_from_the_training_command_to_c(tmp_path):
    printed = follow("lerobot-to-c.md", tmp_path, {"--steps=3000": "--steps=20"})
    assert "Verified" in printed and re.search(r"\d\.\d\d from the goal\n$", printed)


def test_int8_is_calibrated_on_plans_and_accepted_by_the_return(tmp_path):
    detour = runpy.run_path(str(EXAMPLE / "detour.py"))
    original = trained(shapes={STATE: (2,), SCENE: (2,)}, joints=2, use_vae=False, dropout=0.0, dim_model=32)
    env, rng, seen, chunks = detour["Detour"](), np.random.default_rng(0), [], []
    for seed in range(256):
        env.reset(seed=seed)
        env.hand = rng.uniform(-0.9, 0.9, 2).astype("f4")
        seen.append([env.hand, env.goal])
        chunks.append([detour["expert"](env, 1)] * 6)
    hands, goals = torch.tensor(np.array(seen)).unbind(1)
    batch = original.pre({STATE: hands, SCENE: goals, "action": torch.tensor(np.array(chunks))})
    optimizer = torch.optim.Adam(original.policy.parameters(), 3e-3)
    for _ in range(200):
        optimizer.zero_grad()
        original.policy(batch | {"action_is_pad": torch.zeros(256, 6, dtype=bool)})[0].backward()
        optimizer.step()

    report = policyport.export(original.live, tmp_path, to=["c"], env=detour["Detour"], precision="int8")
    figures = report.precision["c"]
    assert "int8" in figures["layers"].values() and figures["loss"]["high"] <= 0.03
    assert figures["returns"]["export"] > figures["returns"]["random"] + 20
