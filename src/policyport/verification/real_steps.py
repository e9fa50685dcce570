"""Gathering real steps for a file in lower precision: some to calibrate on, and others to judge it on."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.contract.signature import QUEUE_POSITION, Role
from policyport.contract.trace import Arrays, Trace, concatenate
from policyport.runtime.noise import draw_noise
from policyport.runtime.runners import Runner
from policyport.verification.closed_loop import ClosedLoop
from policyport.verification.replay import one_by_one, play_back

_FIRST_SEED = 1_000_000
_FEWEST_EPISODES, _FEWEST_PLAYED = 8, 10_000  # steps
_FEWEST_STEPS = 64
_CALIBRATION = (10_000, 2**27)  # the most steps, and the most bytes of them
_MOST_PLANS = 320  # each gives a layer many rows: its tokens, its times or its iterations
_LONGEST_EPISODE = (100_000, 2**29)
_ENOUGH_JUDGED = (20_000, 2**28)  # no further episode starts after this, however few there were
_FEWEST_JUDGED = 1000
_STORED = (10_000, 2**22)
_RUN = 16  # neighbouring steps are alike, so a recording is dealt out in runs


@dataclass(frozen=True)
class RealSteps:
    calibration: Arrays  # every input, the state too, in random order
    stored: Trace  # for the bundle to keep
    more: Sequence[Trace] = ()  # on which the limit must hold as well
    cut_off_at: int | None = None  # where an episode that went on had to be ended

    @property
    def judged(self) -> list[Trace]:
        return [self.stored, *self.more]

    @staticmethod
    def from_play(loop: ClosedLoop, master: Runner, recording: Trace | None) -> RealSteps:
        """Play whole episodes to judge on, since the error of a state can grow to their very end."""
        manifest, seeds = loop.manifest, itertools.count(_FIRST_SEED)
        sampler = _ReservoirSampler(master, _steps_within(manifest, *_CALIBRATION))
        for count in itertools.count(1):
            loop.episode(sampler, next(seeds))
            if count >= _FEWEST_EPISODES and sampler.calls >= _FEWEST_PLAYED:
                break
        longest, enough = (_steps_within(manifest, *limit) for limit in (_LONGEST_EPISODE, _ENOUGH_JUDGED))
        episodes, steps, cut_off_at = list[Trace](), 0, None
        while steps < enough and (len(episodes) < _FEWEST_EPISODES or steps < _FEWEST_JUDGED):
            recorder = _Recorder(master)
            if not loop.episode(recorder, next(seeds), longest).finished:
                cut_off_at = longest
            episodes.append(recorder.episode(manifest))
            steps += len(episodes[-1])
        stored, more = Trace.join(episodes), []
        if steps > (most := _steps_within(manifest, *_STORED)):
            stored, more = first_steps(stored, most), [stored]
        if recording:
            more.append(recording)
        return RealSteps(_planning(manifest, sampler.shuffled()), stored, more, cut_off_at)

    @staticmethod
    def from_recording(manifest: Manifest, master: Runner, recording: Trace) -> RealSteps:
        """Take all steps of a recording to judge on, and half of them to calibrate on."""
        if len(recording) < _FEWEST_STEPS:
            raise InputError(
                f"The trace has {len(recording)} steps, and --precision needs at least {_FEWEST_STEPS} to "
                "calibrate on and to judge. Record more, or pass --env."
            )
        rng = np.random.default_rng(0)
        judged = Trace(recording.inputs, recording.episode_start, recording.outputs)
        if noise := manifest.signature.having(Role.NOISE):  # or the layers that scale it would have no effect
            noisy = Trace(recording.inputs | draw_noise(noise, len(recording), rng), recording.episode_start)
            drawn = play_back(master, manifest, noisy, one_by_one(noisy))
            judged = Trace.join([judged, replace(noisy, outputs=drawn)])
        recorder = _Recorder(master)
        outputs = play_back(recorder, manifest, judged, one_by_one(judged))
        seen = rng.permutation(np.flatnonzero(np.arange(len(judged)) % len(recording) // _RUN % 2 == 0))
        calibration = concatenate([recorder.inputs[step] for step in seen])
        return RealSteps(_planning(manifest, calibration), replace(judged, outputs=outputs | judged.outputs))


def played_steps(loop: ClosedLoop, runner: Runner) -> Trace:
    """Play a few episodes, and give the first steps of each."""
    most, episodes = _steps_within(loop.manifest, *_STORED) // _FEWEST_EPISODES, []
    for seed in range(_FIRST_SEED, _FIRST_SEED + _FEWEST_EPISODES):
        loop.episode(recorder := _Recorder(runner), seed, most)
        episodes.append(recorder.episode(loop.manifest))
    return Trace.join(episodes)


def _planning(manifest: Manifest, steps: Arrays) -> Arrays:
    """Have each step plan anew, since one that takes from the queue shows nothing of the network."""
    if manifest.steps_per_plan == 1:
        return steps
    positions = [x.name for x in manifest.signature.having(Role.STATE) if x.path == (QUEUE_POSITION,)]
    return {name: (x * 0 if name in positions else x)[:_MOST_PLANS] for name, x in steps.items()}


def first_steps(trace: Trace, most: int) -> Trace:
    """Take equally many steps from the start of each episode, and at most `most` in all."""
    episodes = trace.episodes()
    return trace.take(np.concatenate([steps[: max(most // len(episodes), 1)] for steps in episodes])[:most])


class _Recorder:
    """A runner that writes down each call."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.inputs: list[Arrays] = []
        self._outputs: list[Arrays] = []

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        self.inputs.append(_copied(inputs))
        self._outputs.append(self._runner(inputs))
        return self._outputs[-1]

    def episode(self, manifest: Manifest) -> Trace:
        inputs, outputs, signature = concatenate(self.inputs), concatenate(self._outputs), manifest.signature
        return Trace(
            {spec.name: inputs[spec.name] for spec in signature.step_inputs},
            np.arange(len(self.inputs)) == 0,
            {spec.name: outputs[spec.name] for spec in signature.step_outputs},
        )


class _ReservoirSampler:
    """A runner that keeps an even sample of its calls' inputs, however many there are."""

    def __init__(self, runner: Runner, size: int) -> None:
        self._runner, self._size, self._rng = runner, size, np.random.default_rng(0)
        self._kept: dict[int, Arrays] = {}
        self.calls = 0

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        place = self.calls if self.calls < self._size else int(self._rng.integers(self.calls + 1))
        if place < self._size:
            self._kept[place] = _copied(inputs)
        self.calls += 1
        return self._runner(inputs)

    def shuffled(self) -> Arrays:
        return concatenate([self._kept[place] for place in self._rng.permutation(len(self._kept))])


def _copied(inputs: Mapping[str, np.ndarray]) -> Arrays:
    # Some environments reuse their observation's memory.
    return {name: array.copy() for name, array in inputs.items()}


def _steps_within(manifest: Manifest, most_steps: int, most_bytes: int) -> int:
    row_bytes = sum(spec.zeros(1).nbytes for spec in manifest.signature.inputs)
    return int(np.clip(most_bytes // row_bytes, _FEWEST_STEPS, most_steps))
