"""The rule that decides a loss of return, on simulated episodes whose true loss is known."""

import numpy as np
import pytest

from policyport.verification.returns import decide

LIMIT, BUDGET, TRIALS = 0.03, 2000, 400


def falls(original, export):
    """Each falls that often, on seeds of its own, and then loses its whole gain."""
    return lambda rng: (rng.random(BUDGET) < export).astype(float) - (rng.random(BUDGET) < original)


def steady(loss, spread):
    return lambda rng: rng.normal(loss, spread, BUDGET)


def decisions(draw):
    rng = np.random.default_rng(0)
    return [decide(lambda count, x=draw(rng): x[:count], LIMIT, BUDGET) for _ in range(TRIALS)]  # noqa: B008


def share_passed(draw):
    return np.mean([loss.passed for loss in decisions(draw)])


@pytest.mark.parametrize(
    "draw", [falls(0, 0.031), falls(0.1, 0.131), steady(0.031, 0.01), steady(0.031, 0.3)]
)
def test_a_loss_just_past_the_limit_rarely_passes(draw):
    assert share_passed(draw) < 0.05


@pytest.mark.parametrize("draw", [falls(0, 0.1), falls(0.2, 0.3), steady(0.06, 0.2)])
def test_a_clear_loss_almost_never_passes(draw):
    assert share_passed(draw) < 0.005


@pytest.mark.parametrize("draw", [falls(0, 0), falls(0, 0.005), falls(0.02, 0.02), steady(0, 0.2)])
def test_a_file_as_good_as_the_original_passes(draw):
    assert share_passed(draw) > 0.95


def test_a_ruined_file_is_refused_at_the_first_look():
    assert {(loss.verdict, loss.episodes) for loss in decisions(falls(0, 0.9))} == {("failed", 40)}


def test_what_the_budget_cannot_decide_is_not_a_pass():
    loss = decide(lambda count: np.resize([1.0, -1.0], count), LIMIT, BUDGET)
    assert abs(loss.share) < LIMIT and not loss.passed and "undecided" in str(loss)
