"""A step that gives only a distribution or Q-values, from which the assembler chooses."""

import numpy as np
import pytest
import torch
from torch import distributions

import policyport
from policyport.contract import spaces
from policyport.contract.manifest import Provenance
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import Bernoulli, Categorical, Gaussian, StepOutput
from policyport.sources import registry
from policyport.sources.base import LoadedPolicy
from policyport.steps.preprocessing import plan_preprocessing
from tests.policies.modules import mlp


def gaussian(out):
    return distributions.Independent(distributions.Normal(out[:, :2], out[:, 2:4].exp()), 1)


def parts(out):
    return [distributions.Categorical(logits=x) for x in out.split([2, 3], 1)]


# The action space, what the step returns for the network's output, and PyTorch's distributions of it.
KINDS = {
    "gaussian": (spaces.box((2,)), lambda x: Gaussian(x[:, :2], x[:, 2:4].exp()), lambda x: [gaussian(x)]),
    "categorical": (spaces.choices(5), Categorical, lambda x: [distributions.Categorical(logits=x)]),
    "joined": (spaces.choices([2, 3]), lambda x: Categorical(x, (2, 3)), parts),
    "bernoulli": (
        spaces.MultiBinary((5,)),
        lambda x: Bernoulli(x, x.sigmoid()),
        lambda x: [distributions.Independent(distributions.Bernoulli(logits=x), 1)],
    ),
}


def export(monkeypatch, out, step, reference, space, description=(), **options):
    def load(thing, options):
        preprocessing = plan_preprocessing(options, spaces.box((3,)))
        network = TorchNetwork(thing, step)
        return LoadedPolicy(
            Provenance("test", "test"), preprocessing, network, reference, space, **dict(description)
        )

    monkeypatch.setattr(registry, "load", load)
    return policyport.export(NETWORK, out, **options)


NETWORK = mlp(3, 8, 5).requires_grad_(False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_modes_samples_and_log_probabilities_are_pytorchs(kind, tmp_path, monkeypatch):
    space, describe, theirs = KINDS[kind]

    def step(network, inputs):
        return StepOutput(distribution=describe(network(inputs.observation)))

    def reference(inputs):
        found = theirs(NETWORK(torch.tensor(inputs.observation)))
        actions = [part.sample() if inputs.sample else part.mode for part in found]
        log_prob = sum(part.log_prob(action) for part, action in zip(found, actions, strict=True))
        return StepOutput(torch.stack(actions, 1), log_prob=log_prob)

    report = export(
        monkeypatch, tmp_path, step, reference, space, sample=True, outputs=["log_prob"], to=["tflite"]
    )
    assert "distribution" in [check.name for check in report.checks if check.passed]


def test_q_values_are_masked(tmp_path, monkeypatch):
    def step(network, inputs):
        return StepOutput(q_values=network(inputs.observation), allowed=inputs.action_mask)

    def reference(inputs):
        q_values = NETWORK(torch.tensor(inputs.observation)).numpy()
        return StepOutput(np.where(inputs.action_mask, q_values, -np.inf).argmax(1))

    export(monkeypatch, tmp_path, step, reference, spaces.choices(5), {"action_mask": [5]})
    policy = policyport.load(tmp_path)
    assert [policy.act(np.ones(3), action_mask=mask) for mask in np.eye(5, dtype=bool)] == [0, 1, 2, 3, 4]
