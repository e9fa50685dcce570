"""What a trace would freeze becomes state, is refused by name, or provably does not matter."""

import collections
import datetime
import gc
import itertools
import math
import random
import signal
import time
from time import monotonic

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import policyport
from tests.policies.formulas import Formula, Walk, assert_acts_like
from tests.support import assert_same_action, names_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CALLS = [0]


class Keeping(nn.Module):
    def __init__(self, step, **kept):
        super().__init__()
        self.step = step
        for name, value in kept.items():
            self.register_buffer(name, value) if torch.is_tensor(value) else setattr(self, name, value)

    def forward(self, obs):
        return self.step(self, obs)


def _ramp(self, obs):
    self.clock += 1
    return obs * (self.clock > 700)


def _average(self, obs):
    self.mean = 0.9 * self.mean + 0.1 * obs
    return obs - self.mean


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: Keeping(_ramp, clock=0), "clock"),
        (lambda: Keeping(_ramp, clock=torch.tensor(5)), "clock"),
        (lambda: Keeping(_average, mean=torch.ones(2)), "mean"),
    ],
)
def test_a_number_or_tensor_that_is_kept_becomes_state(build, name, tmp_path):
    report = policyport.export(
        build(), tmp_path, obs_shape=(2,), to=["tflite"], settings={"initial_memory": "saved"}
    )
    assert name in report.notes[0]
    assert names_of(tmp_path, "inputs") == ["obs", f"state_{name}"]
    original, policy = build(), policyport.load(tmp_path, "tflite")
    for obs in np.random.default_rng(0).normal(size=(750, 2)).astype("f4"):
        assert_same_action(policy.act(obs), original(torch.tensor(obs)[None])[0].numpy())


def _branch_on_clock(self, obs):
    self.clock += 1
    return obs * 2 if self.clock > 50_000 else obs * 1


def _repeat(self, obs):
    if self.clock % 3 == 0:
        self.held = obs * 2
    self.clock += 1
    return self.held


def _history(self, obs):
    self.past.append(obs)
    return torch.stack(list(self.past)).mean(0)


def _global(self, obs):
    CALLS[0] += 1
    return obs * (CALLS[0] < 10**6)


def _guarded(self, obs):
    try:
        return obs * 0 if obs.max() > 1e4 else obs * 1
    except RuntimeError:
        return obs * 1


@pytest.mark.parametrize(
    ("module", "named"),
    [
        (Keeping(_history, past=collections.deque(maxlen=3)), "memory in past"),
        (Keeping(_global), "the global CALLS"),
        (Keeping(lambda s, x: x * (s.own.random() > 1e-6), own=random.Random(0)), "random numbers from own"),
        (Keeping(lambda _, x: nn.functional.dropout(x, 1e-6)), "training=False"),
        (Keeping(lambda _, x: -x if random.random() < 1e-6 else x * 1), "Python's `random`"),
        (Keeping(lambda _, x: -x if np.random.rand() > 1 - 1e-6 else x * 1), "numpy.random"),
        (Keeping(lambda s, x: x + s.rng.normal(), rng=np.random.default_rng(0)), "random numbers from rng"),
    ],
)
def test_what_cannot_be_state_is_refused_by_name(module, named, tmp_path):
    with pytest.raises(policyport.InputError, match=named):
        policyport.export(module, tmp_path, obs_shape=(2,))


def _counting(change):
    """Make a step whose gain is `change` of its count, and whose choice hides that on most inputs."""

    def step(self, obs):
        self.clock += 1
        return (obs + torch.tensor([0, 1e-3]) * change(self.clock)).argmax(1)

    return Keeping(step, clock=0)


def _enclosed():
    count = 0

    def step(self, obs):
        nonlocal count
        count += 1
        return obs * (count != 123_456_789)

    return Keeping(step)


def _in_a_dict(self, obs):
    self.seen["steps"] += 1
    is_late, is_even = self.seen["steps"] > 7e8, self.seen["steps"] % 7919 == 0
    return -obs if is_late & is_even else obs * 1


def _logged(self, obs):
    self.log.append(1)
    return obs * (not 4321 < len(self.log) < 4400)


def _tiring(self, obs):
    action = obs * getattr(self, "gain", 1.0)
    self.clock += 1
    if self.clock == 86_400:
        self.gain = 0.5
    return action


def _in_an_array(self, obs):
    self.clock += 1
    return obs * (0.0 if 0.5 < self.clock[0] / 7e5 < 0.6 else 1.0)


def _first_call(self, obs):
    was_started, self.started = self.started, True
    return obs * (1.0 if was_started else 0.0)


def _own_import(self, obs):
    from time import time_ns

    return obs * (time_ns() % 10**15 > 10)


def _deadline(self, obs):
    start = time.perf_counter()
    action = obs * 2
    return action if time.perf_counter() - start < 5 else obs * 0


@pytest.mark.parametrize(
    ("module", "named"),
    [
        (_counting(lambda n: 0.0 if math.sin(n / 1e5) > 0.99999 else 1.0), "memory in clock"),
        (_counting(lambda n: {77_777: 0.0}.get(n, 1.0)), "memory in clock"),
        (_enclosed(), "memory in step.count"),
        (Keeping(_in_a_dict, seen={"steps": 0}), "memory in seen"),
        (Keeping(_logged, log=[]), "memory in log"),
        (Keeping(_tiring, clock=0), "memory in .*gain"),
        (Keeping(_in_an_array, clock=np.zeros(1)), "memory in clock"),
        (Keeping(lambda s, x: x * (next(s.steps) != 54_321), steps=itertools.count()), "memory in steps"),
        (Keeping(lambda s, x: x * next(s.gains), gains=itertools.cycle([1] * 99 + [0])), "memory in gains"),
        (Keeping(lambda s, x: x * (monotonic() - s.born > 600), born=monotonic()), "clock .time.monotonic"),
        (Keeping(lambda s, x: x * (s.now() % 86_400 > 1), now=time.time), "clock .time.time"),
        (Keeping(lambda _, x: x * (datetime.date.today().day != 13)), "clock .date.today"),
        (Keeping(lambda _, x: x * (datetime.datetime.now().weekday() < 5)), "clock .datetime.now"),
        (Keeping(lambda _, x: x * (time.localtime().tm_yday != 200)), "clock .time.localtime"),
        (Keeping(lambda _, x: x * (time.strftime("%m%d") != "0229")), "clock .time.strftime"),
        (Keeping(lambda _, x: x * (pd.Timestamp.now().dayofyear != 200)), "clock .Timestamp.now"),
        (Keeping(lambda _, x: x * bool(np.is_busday(np.datetime64("today")))), "clock .numpy.datetime64"),
        (Keeping(_own_import), "clock .time.time_ns"),
        (Keeping(_deadline), "clock .time.perf_counter"),
        (Keeping(lambda _, x: x * (random.randrange(10**6) != 7)), "Python's `random`"),
        (Keeping(lambda _, x: x * (random.gauss(0, 1) < 6)), "Python's `random`"),
        (Keeping(lambda _, x: x * np.random.choice([1.0, 0.0], p=[1 - 1e-9, 1e-9])), "numpy.random"),
        (Keeping(lambda _, x: x * (np.random.default_rng().random() > 1e-9)), "without a seed"),
    ],
)
def test_a_window_that_no_replay_would_reach_is_refused_by_name(module, named, tmp_path):
    with pytest.raises(policyport.InputError, match=named):
        policyport.export(module, tmp_path, obs_shape=(2,))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "steps"),
    [
        (lambda: Keeping(_branch_on_clock, clock=0), 50_010),
        (lambda: Keeping(_repeat, clock=0, held=torch.zeros(1, 2)), 10),
        (lambda: _counting(lambda n: 0.0 if 1080 <= n % 1440 < 1200 else 1.0), 1500),
        (lambda: _counting(lambda n: 0.0 if int(n / 3600) % 24 == 18 else 1.0), 70_000),
        (lambda: Keeping(_first_call, started=False), 3),
    ],
)
def test_a_branch_on_memory_is_kept(build, steps, tmp_path):
    policyport.export(build(), tmp_path, obs_shape=(2,))
    original, policy, obs = build(), policyport.load(tmp_path), torch.tensor([[0.5005, 0.5]])
    expected = np.array([original(obs * (1 + step % 2 * 1e-3))[0].numpy() for step in range(steps)])
    assert len(np.unique(expected[::2], axis=0)) > 1
    assert_same_action(
        np.array([policy.act(obs[0].numpy() * (1 + x % 2 * 1e-3)) for x in range(steps)]), expected
    )


def test_a_branch_inside_try_is_kept(tmp_path):
    policyport.export(Keeping(_guarded), tmp_path, obs_shape=(2,))
    assert policyport.load(tmp_path).predict(np.float32([[1, 2], [1, 2e4]]))[0].tolist() == [[1, 2], [0, 0]]


@pytest.mark.slow
def test_timers_counters_and_draws_that_change_no_action_pass(tmp_path):
    def step(self, obs):
        start = monotonic()
        while monotonic() - start < 1e-5:  # keeps a rate
            pass
        if self.table is None or start - self.built > 60:  # a cache that expires
            self.table, self.built = torch.arange(2.0).exp(), start
        self.scratch[:] = self.table * 2
        action = obs * self.scratch + np.random.normal(0, self.epsilon)
        if random.random() <= self.epsilon or np.random.randint(100) < 100 * self.epsilon:
            action = -action
        self.calls += 1
        self.seconds.append(monotonic() - start)
        self.slowest = max(self.slowest, self.seconds[-1])
        if self.calls % 1000 == 0:
            print(f"{datetime.datetime.now():%H:%M} {sum(self.seconds) / len(self.seconds):.3f}")
        return action

    kept = {"table": None, "built": 0.0, "scratch": torch.zeros(2), "epsilon": 0.0}
    module = Keeping(step, calls=0, seconds=[], slowest=0.0, **kept)
    assert not policyport.export(module, tmp_path, obs_shape=(2,)).warnings
    assert names_of(tmp_path, "inputs") == ["obs"]


def _delayed(self, obs):
    action, self.older, self.old = obs - self.older, self.old, obs * 1
    return action


def test_memory_that_only_feeds_other_memory_becomes_state_too(tmp_path):
    policyport.export(
        Keeping(_delayed, old=torch.zeros(1, 2), older=torch.zeros(1, 2)), tmp_path, obs_shape=2
    )
    policy = policyport.load(tmp_path)
    assert [policy.act([x, x])[0] for x in (1, 2, 4, 8)] == [1, 2, 3, 6]


class Timed(gymnasium.ObservationWrapper):
    def __init__(self, env, limit):
        super().__init__(env)
        self.limit, self.calls = limit, 0

    def observation(self, observation):
        self.calls, self.seen_at = self.calls + 1, monotonic()
        return np.clip(observation, -1e4, self.limit(self))


@pytest.mark.slow
def test_a_wrapper_may_time_itself_but_not_act_on_that_and_its_count_is_state(tmp_path):
    def export(limit):
        env = Timed(Walk(gymnasium.spaces.Box(-1, 1, (2,))), limit)
        return policyport.export(nn.Linear(2, 2), tmp_path, env=env)

    with pytest.raises(policyport.InputError, match=r"Timed .* clock .time.monotonic"):
        export(lambda self: 1e3 if self.seen_at % 86_400 < 1 else 1e4)
    export(lambda self: 1e3 if 1080 <= self.calls % 1440 < 1200 else 1e4)
    assert names_of(tmp_path, "inputs") == ["obs", "state_calls"]
    assert export(lambda self: 0.5).passed


def test_logs_and_caches_are_no_memory(tmp_path, request):
    gc.callbacks.append(lambda *_: time.time())  # as a profiler's, which is no part of the policy
    request.addfinalizer(gc.callbacks.pop)

    def step(self, obs):
        assert len([[] for _ in range(5000)])  # enough new objects to set off a collection
        self.calls += 1
        self.log.append(1)
        self.total += obs.sum()
        self.latest = obs * 2
        return self.latest + 1

    module = Keeping(step, calls=0, log=[])
    module.total = torch.zeros(())
    assert not policyport.export(module, tmp_path, obs_shape=(2,)).warnings
    assert names_of(tmp_path, "inputs") == ["obs"]


@pytest.mark.parametrize(
    ("formula", "said"),
    [
        (lambda x: x / x.abs().max().clamp(min=500), "affect each other"),
        (lambda x: x + x.softmax(0), "affect each other"),
        (lambda x: x * 2 if x.shape[0] > 1 else x * 1, "branches on the batch size"),
        (lambda x: x * 2 if len(x) > 100 else x * 1, "larger batch"),
    ],
)
def test_each_row_acts_as_it_would_alone(formula, said, tmp_path):
    assert said in policyport.export(Formula(formula), tmp_path, obs_shape=(2,)).notes[0]
    assert_acts_like(tmp_path, Formula(formula), np.float32([[1, 2], [9000, 0]] * 60))


@pytest.mark.slow
def test_a_keras_model_may_count_its_calls_but_not_act_on_that(tmp_path):
    import keras

    def counting(gain):
        calls = [0]

        def scale(x):
            calls[0] += 1
            return x * gain(calls[0])

        return keras.Sequential([keras.Input((3,)), keras.layers.Lambda(scale)])

    with pytest.raises(policyport.InputError, match=r"memory in scale\.calls"):
        policyport.export(counting(lambda n: 0.0 if 1080 <= n % 1440 < 1200 else 1.0), tmp_path)
    assert policyport.export(counting(lambda n: 0.5), tmp_path).passed


def test_a_signal_handler_that_interrupts_the_policy_is_not_examined(tmp_path):
    """Such as a profiler's. A trial would undo what it writes, and replace what it reads."""
    arrivals, log = [], (tmp_path / "arrivals").open("wb", buffering=0)

    def on_signal(number, frame):
        log.write(b".")
        arrivals.append(number)

    def interrupted(self, obs):
        signal.raise_signal(signal.SIGUSR1)
        self.calls.append(1)
        return obs * 2

    earlier = signal.signal(signal.SIGUSR1, on_signal)
    try:
        assert policyport.export(Keeping(interrupted, calls=[]), tmp_path / "out", obs_shape=(2,)).passed
    finally:
        signal.signal(signal.SIGUSR1, earlier)
        log.close()
    assert len(arrivals) == (tmp_path / "arrivals").stat().st_size > 0
