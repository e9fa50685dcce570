"""Holding an export against what a robot framework itself does."""

import numpy as np

import policyport
from tests.support import AVAILABLE, assert_same_action

TARGET = "c" if "c" in AVAILABLE else "tflite"
STEPS, EPISODE = 24, 12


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
    theirs = np.asarray(draws, float).reshape(len(draws), *ours.shape[1:])
    assert theirs.std(0).max() > 0.01
    for level in np.quantile(theirs, [0.1, 0.3, 0.5, 0.7, 0.9], axis=0) + 1e-5:
        np.testing.assert_allclose((ours <= level).mean(0), (theirs <= level).mean(0), atol=0.055)


def _as_taken(policy, row):
    space = policy.manifest["observation_space"]
    return (
        {key: row[key] for key, _ in space["spaces"]} if space["type"] == "Dict" else next(iter(row.values()))
    )
