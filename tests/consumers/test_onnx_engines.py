"""policy.onnx in other engines than onnxruntime. The manual's table must say what each does."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import policyport
from tests.conftest import ROOT, release_folder
from tests.field.conftest import SETTINGS, Paddler
from tests.policies import all_policies
from tests.policies.modules import mlp
from tests.robots.programs import write

ENGINES = {
    "OpenVINO": ("openvino", "openvino-2026.5.1"),
    "tract": ("tract", "tract-0.23.9"),
    "MNN": ("mnn", "MNN-3.6.1"),
    "OpenCV 5": ("opencv", "opencv_python_headless-5.1.0.95"),
    "OpenCV 4": ("opencv", "opencv_python_headless-4.14.0.94"),
}


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.calm, self.recovery = mlp(4, 64, 64, 2), mlp(4, 64, 64, 2)

    def forward(self, obs):
        return self.recovery(obs) if obs[0, 0] > 0 else self.calm(obs)


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.refine = mlp(4, 16, 4)

    def forward(self, obs):
        for _ in range(40):
            obs = 0.9 * obs + 0.1 * self.refine(obs)
        return obs


def from_the_table(name):
    return lambda folder: ((subject := all_policies()[name](folder)).source, subject.options)


KINDS = {
    "Continuous, with a normaliser": lambda _: (Paddler(), {"obs_shape": (69,)}),
    "Discrete": lambda _: (mlp(4, 16, 3), {"obs_shape": (4,), "head": "argmax"}),
    "With a mask": from_the_table("sb3-maskable"),
    "A camera's bytes": from_the_table("sb3-dqn-cnn"),
    "An LSTM": from_the_table("module-lstm"),
    "A GRU": from_the_table("module-gru-with-initial-state"),
    "A robot's controller": lambda folder: (
        Paddler(),
        {"controller": write(folder / "robot.yaml", SETTINGS)},
    ),
    "A branch": lambda _: (Branching(), {"obs_shape": (4,)}),
    "A loop": lambda _: (Looping(), {"obs_shape": (4,)}),
}


def exported(kind, folder):
    torch.manual_seed(0)
    source, options = KINDS[kind](folder)
    policyport.export(source, folder / "out", **options)
    return folder / "out"


def outcome(engine, bundle):
    name, release = ENGINES[engine]
    command = [sys.executable, Path(__file__).with_name("onnx_engines.py"), name, bundle]
    variables = os.environ | {"PYTHONPATH": str(release_folder(release))}
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, errors="replace", check=False
    )
    return "no" if done.returncode else re.findall("^(yes|wrong)$", done.stdout, re.MULTILINE)[-1]


def test_opencv_4_gives_a_discrete_action_and_not_its_scores(tmp_path):
    assert outcome("OpenCV 4", exported("Discrete", tmp_path)) == "yes"


@pytest.mark.consumers
@pytest.mark.parametrize("kind", KINDS)
def test_the_manual_says_what_each_engine_takes(kind, tmp_path):
    bundle = exported(kind, tmp_path)
    row = " | ".join(outcome(engine, bundle).replace("wrong", "**wrong**") for engine in ENGINES)
    assert f"| {kind} | {row} |" in (ROOT / "docs/engines.md").read_text()
