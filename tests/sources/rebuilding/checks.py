"""Holding an export against what a robot framework itself does."""

import os

import numpy as np
import torch

import policyport
from policyport.contract import spaces
from policyport.contract.facts import Facts
from policyport.contract.reference import ReferenceInput
from policyport.sources import registry
from policyport.sources.base import Options, Request
from policyport.steps.base import Originals
from tests.support import AVAILABLE, assert_same_action

TARGET = "c" if "c" in AVAILABLE else "tflite"
STEPS, EPISODE, DRAWS = 24, 12, 6000


def observations(shapes):
    """Rows by group, wide enough to meet the normalisers' clips."""
    rng = np.random.default_rng(1)
    return [
        {
            name: (rng.normal(1, 8 if step % 3 else 40, shape)).astype(np.float32)
            for name, shape in shapes.items()
        }
        for step in range(STEPS)
    ]


def play(rows, act, reset=lambda: None):
    """Give the framework's answer at each step, as a dict of outputs."""
    answers = []
    for step, row in enumerate(rows):
        if step % EPISODE == 0:
            reset()
        answer = act(row)
        answers.append(answer if isinstance(answer, dict) else {"action": answer})
    return [{name: np.asarray(x) for name, x in answer.items()} for answer in answers]


def assert_exports(source, out, rows, answers, **options):
    report = policyport.export(
        source, out, to=[TARGET], outputs=sorted(answers[0].keys() - {"action"}), **options
    )
    policy = policyport.load(out, TARGET)
    for step, (row, answer) in enumerate(zip(rows, answers, strict=True)):
        if step % EPISODE == 0:
            policy.reset()
        outputs = policy.step(_as_taken(policy, row))
        for name, expected in answer.items():
            assert_same_action(outputs[name], expected.reshape(np.shape(outputs[name])))
    assert len({answer["action"].tobytes() for answer in answers}) > 1
    return report


def assert_draws_alike(source, out, row, draws, **options):
    """`draws` are many of the framework's actions on `row`, each at the start of an episode."""
    policyport.export(source, out, to=[TARGET], sample=True, **options)
    policy = policyport.load(out, TARGET)
    observation = _as_taken(policy, row)
    ours = np.array([policy.predict(observation, deterministic=False)[0] for _ in range(3000)], float)
    assert np.asarray(draws, float).std(0).max() > 0.01
    _assert_distributed_alike(ours, draws)


def assert_read_alike(source, rows, answers, draws=None, **settings):
    """Compare our reading, with no export. `draws` are the framework's on the second row, with no memory."""

    def reading(sample):
        facts = Facts(settings)
        policy = registry.load(source, Options(request=Request(sample=sample), facts=facts))
        assert not facts.open, facts.question()

        def act(row, state, count=1):
            parts = {name: x[np.newaxis].repeat(count, 0) for name, x in row.items()}
            space = policy.preprocessing.space
            is_dict = isinstance(space, spaces.Dict)
            given = {name: parts[name] for name in space.spaces} if is_dict else next(iter(parts.values()))
            start = {name: torch.zeros(count, *x.shape) for name, x in policy.initial_state.items()}
            seen = Originals(policy.preprocessing.steps).observe(given)
            return policy.reference(ReferenceInput(seen, state or start, sample=sample))

        return act

    act, output = reading(sample=False), None
    for step, (row, answer) in enumerate(zip(rows, answers, strict=True)):
        output = act(row, output.next_state if step % EPISODE else None)
        np.testing.assert_allclose(output.action.ravel(), answer["action"].ravel(), rtol=1e-4, atol=1e-4)
    if draws is not None:
        _assert_distributed_alike(reading(sample=True)(rows[1], None, DRAWS).action, draws)


def seeds(count):
    """Give the seeds of `count` random configurations, or of as many and whichever the environment says."""
    first = int(os.environ.get("POLICYPORT_RANDOM_POLICIES_SEED", 0))
    return range(first, first + int(os.environ.get("POLICYPORT_RANDOM_POLICIES", count)))


def some_of(rng, **choices):
    """Choose a value for each option, or leave it to its default."""
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.7}


def _assert_distributed_alike(ours, draws):
    theirs = np.asarray(draws, float).reshape(len(draws), *ours.shape[1:])
    for level in np.quantile(theirs, [0.1, 0.3, 0.5, 0.7, 0.9], axis=0) + 1e-5:
        np.testing.assert_allclose((ours <= level).mean(0), (theirs <= level).mean(0), atol=0.055)


def _as_taken(policy, row):
    space = policy.manifest["observation_space"]
    return (
        {key: row[key] for key, _ in space["spaces"]} if space["type"] == "Dict" else next(iter(row.values()))
    )
