"""`serve` keeps an episode's state for a client that was written for Triton."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from starlette.exceptions import HTTPException
from tritonclient.utils import InferenceServerException

from policyport import InputError
from policyport.serving import episodes, issued_states
from policyport.serving.episodes import Episodes, SequenceStep
from policyport.serving.model import Model
from tests.policies.bundles import AWKWARD
from tests.serving.servers import (
    infer_path,
    play_sequences,
    reload_under_a_carried_state,
    running,
    triton_step,
)

pytestmark = pytest.mark.xdist_group("deploy")

ONES = {"obs": np.ones((1, 2), "f4")}  # on which "counting" gives the number of earlier steps


def count(v2, sequence_id, feed=ONES, **flags):
    return triton_step(v2, "counting", feed, sequence_id=sequence_id, **flags)["action"][0, 0]


@pytest.mark.parametrize("name", ["lstm", "masked", AWKWARD])
def test_plays_whole_episodes(server, bundles, name):
    play_sequences(server, bundles(name))


@pytest.mark.slow
def test_plays_a_transformer(bundles):
    with running(bundles("transformer")) as server:
        play_sequences(server, bundles("transformer"))


def test_a_sequence_lasts_from_its_start_to_its_end(server):
    with server.triton() as v2:
        assert [count(v2, 7, sequence_start=True), count(v2, 7), count(v2, 7)] == [0, 1, 2]
        assert [count(v2, "7", sequence_start=True), count(v2, "7", sequence_end=True)] == [0, 1]
        assert [count(v2, 7), count(v2, 7, sequence_start=True), count(v2, 7, sequence_end=True)] == [3, 0, 1]
        assert count(v2, 8, sequence_start=True, sequence_end=True) == 0
        for ended in (7, "7", 8, "never started"):
            with pytest.raises(InferenceServerException, match="Set sequence_start"):
                count(v2, ended)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"obs": np.full((1, 2), np.nan, "f4")}, "obs holds NaN"),
        ({"obs": np.ones((2, 2), "f4")}, "takes one. Give each episode its own request"),
        (ONES | {"state_h": np.zeros(1, "f4")}, "the server keeps state_h"),
    ],
)
def test_a_refused_step_leaves_the_episode_as_it_was(server, feed, message):
    with server.triton() as v2:
        count(v2, 9, sequence_start=True)
        for flags in ({}, {"sequence_start": True}, {"sequence_end": True}):
            with pytest.raises(InferenceServerException, match=message):
                count(v2, 9, feed, **flags)
        assert count(v2, 9, sequence_end=True) == 1


@pytest.mark.parametrize(
    "wrong",
    [{"sequence_id": x} for x in (-1, 2**64, 1.5, True, [1], "x" * 129)] + [{"sequence_start": "false"}],
    ids=lambda wrong: str(wrong)[:30],
)
def test_refuses_malformed_parameters(server, wrong):
    obs = {"name": "obs", "shape": [1, 2], "datatype": "FP32", "data": [1, 1]}
    body = {"inputs": [obs], "parameters": {"sequence_id": 1, "sequence_start": True} | wrong}
    status, reply = server.request("POST", infer_path("counting"), body)
    assert status == 400 and reply["error"].startswith(f"{next(iter(wrong))} must be")


@pytest.fixture
def step(bundles):
    """Takes a step without a server."""
    kept, counting = Episodes(), Model("policy", bundles("counting"), "onnx")

    def take(sequence_id, starts=False, model=counting):
        return kept.act(model, SequenceStep(sequence_id, starts, ends=False), ONES)["action"][0, 0]

    return take


def test_steps_of_one_episode_take_turns(step):
    step(1, starts=True)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(step, [1] * 200)) == list(range(1, 201))


def test_only_an_abandoned_episode_gives_up_its_place(step, monkeypatch):
    monkeypatch.setattr(episodes, "MAX_EPISODES", 2)
    step(1, starts=True), step(2, starts=True)
    with pytest.raises(HTTPException, match=r"503.*limit of 2 sequences"):
        step(3, starts=True)
    assert [step(1), step(2, starts=True)] == [1, 0]
    monkeypatch.setattr(episodes, "IDLE_SECONDS", -1)
    with pytest.raises(InputError, match="was idle"):
        step(1)
    assert step(3, starts=True) == 0


def test_an_episode_finishes_on_the_policy_that_it_began_on(step, bundles):
    tens = Model("policy", bundles("counting-tens"), "onnx")
    step(1, starts=True)
    assert [step(1, model=tens), step(1, model=tens)] == [1, 2]
    assert [step(1, starts=True, model=tens), step(1, model=tens)] == [0, 10]
    with pytest.raises(InputError, match="replaced by a policy with other tensors"):
        step(1, model=Model("policy", bundles("lstm"), "onnx"))


def test_a_carried_state_is_not_fed_to_the_next_policy(copy_of, bundles):
    folder = copy_of("counting")
    with running(folder) as server:
        reload_under_a_carried_state(server, folder, bundles("counting-tens"))


def test_busy_episodes_do_not_push_out_a_slow_ones_state(monkeypatch):
    monkeypatch.setattr(issued_states, "MAX_STATES", 3)
    states, chain = issued_states.IssuedStates(), [bytes([number]) for number in range(10)]
    states.advance("model", "old", [], [b"slow"])
    for given, issued in itertools.pairwise(chain):
        states.advance("model", "old", [given], [issued])
    assert states.advance("model", "new", [b"slow", b"", b"made by hand", chain[-2]], []) == [0, 3]
