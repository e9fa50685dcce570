"""Verification, with its defaults and no environment, must catch each fault that is planted in a good export.

A subject is built twice: as it should be, and with one fault. The faulty graph is checked against the
good original, once at export and once as a file that was swapped into the good bundle.
"""

import hashlib
import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
from torch import nn

import policyport
from policyport.frontends.pytorch import tracing
from policyport.graph import integers
from policyport.sources.base import Options, Request
from policyport.workflows import loading
from tests.policies.modules import mlp

MEAN, VAR, EPSILON = torch.tensor([0.5, -1.0, 0.0, 2.0]), torch.tensor([1.0, 0.2, 1e-4, 4.0]), 1e-5


class Planted(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        torch.manual_seed(0)
        self.fault = fault
        self.build()


class Normalised(Planted):
    options = {"example": np.array([0.5, -1.0, 0.0, 2.0], "f4")}  # noqa: RUF012

    def build(self):
        self.net = mlp(4, 16, 2, activation=nn.ReLU)

    def scores(self, obs):
        std = VAR.sqrt() + EPSILON if self.fault == "epsilon outside the root" else (VAR + EPSILON).sqrt()
        scaled = (obs - MEAN) / std
        scaled = scaled if self.fault == "observation not clipped" else scaled.clamp(-10, 10)
        return self.net(obs if self.fault == "normaliser dropped" else scaled)

    def forward(self, obs):
        action = self.scores(obs)
        action = action if self.fault == "action not clipped" else action.clamp(-1, 1)
        action = action if self.fault == "action not rescaled" else 2 * action
        faults = {
            "rows leak": lambda: action + 0.01 * (action.mean(0) - action),
            "frozen": lambda: action * 0 + 0.3,
            "NaN": lambda: torch.where(obs[:, :1] > 3, torch.nan, action),
        }
        return faults.get(self.fault, lambda: action)()


class Choosing(Normalised):
    def forward(self, obs):
        choice = (self.scores(obs) - self.scores(MEAN[None])).argmax(1)
        return choice * 0 if self.fault == "frozen" else choice


class Sensing(Planted):
    options = {  # noqa: RUF012
        "example": {
            "left": np.zeros(3, "f4"),
            "right": np.zeros(3, "f4"),
            "image": np.zeros((12, 12, 1), "u1"),
        }
    }

    def build(self):
        self.eye, self.net = nn.Conv2d(1, 2, 3, stride=3), mlp(6 + 32, 16, 3)

    def forward(self, obs):
        sides = [obs["left"], obs["right"]][:: -1 if self.fault == "keys swapped" else 1]
        image = obs["image"].permute(0, 3, *((2, 1) if self.fault == "image transposed" else (1, 2))) / 255
        return self.net(torch.cat([*sides, self.eye(image).flatten(1)], 1)).argmax(1)


class Remembering(Planted):
    options = {"obs_shape": (3,), "example_state": (torch.zeros(6), torch.zeros(6))}  # noqa: RUF012

    def build(self):
        self.gates, self.out = nn.Linear(9, 24), nn.Linear(6, 2)

    def forward(self, obs, state):
        h, c = state[::-1] if self.fault == "states swapped" else state
        if self.fault == "state never resets":  # zeros no longer mean a fresh start
            c = torch.where((h == 0).all(1, keepdim=True), 0.2, c)
        i, f, g, o = self.gates(torch.cat([obs, h], 1)).chunk(4, 1)
        i, f = (f, i) if self.fault == "gates swapped" else (i, f)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return self.out(h), (state if self.fault == "state not carried" else (h, c))


class Masking(Planted):
    options = {"example": {"obs": np.zeros(4, "f4"), "mask": np.ones(3, bool)}}  # noqa: RUF012

    def build(self):
        self.net = mlp(4, 16, 3)

    def forward(self, obs):
        scores = self.net(obs["obs"])
        return (scores if self.fault == "mask ignored" else scores.masked_fill(~obs["mask"], -1e8)).argmax(1)


class Drawing(Planted):
    options = {"obs_shape": (4,), "sample": True}  # noqa: RUF012

    def build(self):
        self.net = mlp(4, 8, 2)

    def forward(self, obs):
        mean, std = self.net(obs), 0.6 if self.fault == "noise too wide" else 0.5
        noise = torch.distributions.Normal(torch.zeros_like(mean), std).sample()
        return mean + (noise[:, :1] if self.fault == "noise shared" else noise)


class FallingBack(Planted):
    options = {"obs_shape": (4,)}  # noqa: RUF012

    def build(self):
        self.net, self.safe = mlp(4, 8, 2), nn.Linear(4, 2)

    def forward(self, obs):
        threshold = 0.02 if self.fault == "threshold moved" else 0.01
        if (obs[0, :2] - torch.tensor([3.7, -1.9])).abs().max() < threshold:
            return self.safe(obs) * (-1 if self.fault == "rare branch wrong" else 1)
        return self.net(obs)


class Refining(Planted):
    options = {"obs_shape": (4,)}  # noqa: RUF012

    def build(self):
        self.net = nn.Linear(4, 4)

    def forward(self, obs):
        x = obs.tanh()
        for step in range(12):
            x = 0.1 * self.net(x) + (0.01 if self.fault == "late iteration wrong" and step == 11 else 0)
            if x.abs().sum() < 5:  # as it always is
                break
        return x


class Counting(Planted):
    options = {"obs_shape": (2,), "example_state": torch.zeros(1, dtype=torch.int64)}  # noqa: RUF012

    def build(self):
        self.net = nn.Linear(2, 2)

    def forward(self, obs, steps):
        late = 1500 if self.fault == "wrong after 1,500 steps" else 2**31 - 1
        return self.net(obs) + torch.where(steps < late, steps * 1000 % 7, 0), steps + 1


# Each fault, and what the report must suspect where the pattern of differences can tell.
FAULTS = [
    (Normalised, "normaliser dropped", "normaliser"),
    (Normalised, "epsilon outside the root", None),
    (Normalised, "observation not clipped", None),
    (Normalised, "action not clipped", None),
    (Normalised, "action not rescaled", "rescaling"),
    (Normalised, "rows leak", "rows of a batch"),
    (Normalised, "frozen", "frozen"),
    (Normalised, "NaN", "NaN"),
    (Choosing, "normaliser dropped", "normaliser"),
    (Choosing, "epsilon outside the root", None),
    (Choosing, "observation not clipped", None),
    (Choosing, "frozen", "frozen"),
    (Sensing, "keys swapped", "order of keys"),
    (Sensing, "image transposed", "image layout"),
    (Remembering, "gates swapped", None),
    (Remembering, "states swapped", "state is carried differently"),
    (Remembering, "state not carried", "state is carried differently"),
    (Remembering, "state never resets", None),
    (Masking, "mask ignored", None),
    (Drawing, "noise too wide", "noise"),
    (Drawing, "noise shared", "noise"),
]
# Only the original can show these: the steps that a bundle stores need not reach them.
HIDDEN_FAULTS = [
    (FallingBack, "rare branch wrong"),
    (FallingBack, "threshold moved"),
    (Refining, "late iteration wrong"),
    (Counting, "wrong after 1,500 steps"),
]


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    """Gives a subject's capture and its bundle, which must pass."""
    made = {}

    def get(subject):
        if subject not in made:
            captured, bundle = (
                _captured(subject(), **subject.options),
                tmp_path_factory.mktemp("good"),
            )
            assert _export(captured, subject, bundle).passed
            made[subject] = captured, bundle
        return made[subject]

    return get


def _captured(module, obs_shape=None, head=None, sample=False, **own):
    options = Options(obs_shape=obs_shape, request=Request(sample=sample, head=head), **own)
    return loading.capture(module, options, None, 1e-4)


def _export(captured, subject, out):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("policyport.workflows.export.capture", lambda *_: captured)
        return policyport.export(subject(), out, **subject.options)


@pytest.mark.parametrize(
    ("subject", "fault", "cause"), FAULTS, ids=[f"{s.__name__}, {f}" for s, f, _ in FAULTS]
)
def test_fault_is_caught(subject, fault, cause, good, tmp_path, monkeypatch):
    monkeypatch.setattr(tracing, "row_mixing_op", lambda program: None)  # which would mend the leak
    captured, bundle = good(subject)
    faulty = _captured(subject(fault), **subject.options).graph
    with pytest.raises(policyport.VerificationError, match=cause) as caught:
        _export(replace(captured, graph=faulty), subject, tmp_path / "out")
    assert not caught.value.report.passed
    assert not (tmp_path / "out").exists()
    with pytest.raises(policyport.VerificationError, match=cause):
        policyport.verify(_swapped_in(bundle, faulty, tmp_path / "swapped"))


@pytest.mark.slow
@pytest.mark.usefixtures("whole_long_episode")
@pytest.mark.parametrize(("subject", "fault"), HIDDEN_FAULTS)
def test_a_fault_that_no_usual_input_shows_is_caught(subject, fault, good, tmp_path):
    captured, faulty = good(subject)[0], _captured(subject(fault), **subject.options)
    with pytest.raises(policyport.VerificationError):
        _export(replace(captured, graph=faulty.graph, decisions=faulty.decisions), subject, tmp_path / "out")


def test_a_target_whose_integers_overflow_after_two_million_steps_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(integers, "_read_only_in_low_bits", lambda program: set(program.nodes))
    with pytest.raises(policyport.VerificationError, match="integer state"):
        policyport.export(Counting(), tmp_path, to=["tflite"], **Counting.options)


def _swapped_in(bundle, graph, folder):
    shutil.copytree(bundle, folder)
    onnx.save(onnx_ir.to_proto(graph), folder / "policy.onnx")
    manifest = json.loads((folder / "policy.json").read_text())
    manifest["files"]["policy.onnx"] = hashlib.sha256((folder / "policy.onnx").read_bytes()).hexdigest()
    (folder / "policy.json").write_text(json.dumps(manifest))
    return folder


def _stubborn(scale=1.0):
    net = mlp(4, 8, 3)
    with torch.no_grad():
        net[-1].bias[0] = 50
        net[-1].weight *= scale
    return net


def test_scores_expose_a_fault_behind_a_single_action(tmp_path, monkeypatch):
    options = {"obs_shape": (4,), "head": "argmax"}
    captured, faulty = (_captured(_stubborn(scale), **options) for scale in (1.0, 1.1))
    monkeypatch.setattr("policyport.workflows.export.capture", lambda *_: captured)
    assert [check.name for check in policyport.export(nn.Identity(), tmp_path, **options).checks][
        -1
    ] == "scores"
    monkeypatch.setattr(
        "policyport.workflows.export.capture", lambda *_: replace(captured, graph=faulty.graph)
    )
    with pytest.raises(policyport.VerificationError, match=r"\(scores\)"):
        policyport.export(nn.Identity(), tmp_path, **options)


def test_a_single_action_without_scores_is_called_weak(tmp_path):
    class Stubborn(nn.Sequential):
        def forward(self, obs):
            return super().forward(obs).argmax(1)

    with pytest.warns(UserWarning, match="weak"):
        assert policyport.export(Stubborn(*_stubborn()), tmp_path, obs_shape=(4,)).passed


def test_nan_on_both_sides_is_a_failure(tmp_path):
    class Root(nn.Module):
        def forward(self, obs):
            return (-1 - obs.abs()).sqrt()

    with pytest.raises(policyport.VerificationError, match="original itself gives NaN") as caught:
        policyport.export(Root(), tmp_path, obs_shape=(2,))
    json.dumps(caught.value.report.to_json(), allow_nan=False)
