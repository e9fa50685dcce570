"""Faults that an exporter of such policies could have, which the default checks must catch."""

from dataclasses import replace

import pytest

import policyport
from policyport.sources.lerobot import planners, processing
from policyport.steps.chunks import ActionQueue, TemporalEnsemble
from tests.sources.lerobot.policies import LEFT, RIGHT, STATE, trained


def swapped_cameras(patch):
    observe = processing.Processing.observe
    patch.setattr(
        processing.Processing,
        "observe",
        lambda step, obs, state: observe(step, {**obs, LEFT: obs[RIGHT], RIGHT: obs[LEFT]}, state),
    )
    # ACT would not do: its attention takes the cameras' tokens in any order.
    shapes = {STATE: (3,), LEFT: (3, 34, 34), RIGHT: (3, 34, 34)}
    original = trained("diffusion", shapes, use_separate_rgb_encoder_per_camera=False, n_obs_steps=1)
    original.pre.steps[-1].stats[LEFT] = original.pre.steps[-1].stats[RIGHT]  # so that only the order tells
    return original


def a_chunk_that_starts_one_step_late(patch):
    planner_for = planners._diffusion

    def late(policy, settings):
        planner = planner_for(policy, settings)
        return replace(planner, plan=lambda own, batch: planner.plan(own, batch).roll(-1, 1))

    patch.setattr(planners, "_diffusion", late)
    return trained("diffusion")


def reversed_ensemble_weights(patch):
    shares = TemporalEnsemble._shares_of_newest
    patch.setattr(
        TemporalEnsemble, "_shares_of_newest", lambda x: shares(replace(x, coefficient=-x.coefficient))
    )
    return trained(temporal_ensemble_coeff=0.01, n_action_steps=1)


def a_stale_anchor(patch):
    """The anchor is the oldest state of the history, and not that of the step that plans."""
    preprocess = processing.Processing._preprocess

    def stale(step, held, history):
        return preprocess(step, held, history)[0], history[STATE][:, 0]

    patch.setattr(processing.Processing, "_preprocess", stale)
    return trained("diffusion").with_relative_actions()


def a_queue_that_plays_one_action_too_many(patch):
    observe = ActionQueue.observe
    patch.setattr(ActionQueue, "observe", lambda x, *args: observe(replace(x, played=x.played + 1), *args))
    return trained(chunk_size=120, n_action_steps=110)


@pytest.mark.parametrize(
    "plant",
    [
        swapped_cameras,
        a_chunk_that_starts_one_step_late,
        reversed_ensemble_weights,
        a_stale_anchor,
        a_queue_that_plays_one_action_too_many,
    ],
)
def test_the_fault_is_caught(plant, monkeypatch, tmp_path):
    with pytest.raises(policyport.VerificationError, match="does not act like the original"):
        policyport.export(plant(monkeypatch).live, tmp_path / "out")
    assert not (tmp_path / "out").exists()
