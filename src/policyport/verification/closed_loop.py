"""Letting the original and each export drive an environment, on the same seeds."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.manifest import Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import flatten, nest, pick
from policyport.contract.trace import Arrays, Trace, concatenate
from policyport.contract.walks import DEFAULT_COMMAND, Walk, other_commands
from policyport.environments import Environment, Episode, play
from policyport.runtime.inputs import InputReader
from policyport.runtime.noise import noise_for_checks
from policyport.runtime.policy import Policy
from policyport.runtime.runners import Runner
from policyport.verification.budget import Budget
from policyport.verification.judge import Judge
from policyport.verification.oracle import Oracle
from policyport.verification.replay import EngineFault
from policyport.verification.report import Check, Mismatch

MAX_EPISODE_STEPS = 5000
_MAX_EPISODE_VALUES = 150_000_000  # since every observation of an episode is kept


@dataclass(frozen=True)
class Rollouts:
    episodes: list[Episode]
    trace: Trace


@dataclass(frozen=True)
class ClosedLoop:
    env: Environment
    manifest: Manifest
    episodes: int
    target_return: float | None
    commands: Sequence[tuple[float, ...]] = ()  # in a scene, instead of those that the controller suggests

    @property
    def max_steps(self) -> int:
        size = sum(math.prod(spec.shape) for spec in self.manifest.signature.having(Role.OBSERVATION))
        return min(
            Budget.of(self.manifest).episode_steps(MAX_EPISODE_STEPS), math.ceil(_MAX_EPISODE_VALUES / size)
        )

    def original(self, oracle: Oracle) -> Rollouts:
        noise: Arrays = {}
        recorder = _Recorder(oracle, self.target_return, noise)
        actions = self.manifest.signature.having(Role.ACTION)

        def act(observation: Any, **keywords: Any) -> Any:
            outputs = recorder.see(observation, **keywords)
            return nest(self.manifest.action_space, {spec.path: outputs[spec.name][0] for spec in actions})

        return Rollouts(self._play(act, recorder.reset, noise), recorder.trace())

    def export(self, runner: Runner) -> list[Episode]:
        noise: Arrays = {}
        policy = self._policy(runner, noise)
        return self._play(policy.act, lambda: policy.reset(target_return=self.target_return), noise)

    def episode(self, runner: Runner, seed: int, max_steps: int = MAX_EPISODE_STEPS) -> Episode:
        """One episode as in production, where a sampling policy draws. `seed` fixes its noise too.

        In a scene, the seed also chooses the command.
        """
        commands = [DEFAULT_COMMAND, *self.other_commands]
        return self._commanded(runner, seed, max_steps, commands[seed % len(commands)])

    def other_walks(self, runner: Runner) -> list[Walk]:
        episodes = (self._commanded(runner, 0, MAX_EPISODE_STEPS, x) for x in self.other_commands)
        return [episode.walk for episode in episodes if episode.walk]

    @property
    def other_commands(self) -> list[tuple[float, ...]]:
        controller = self.manifest.controller
        return list(self.commands or other_commands(controller)) if controller and self.env.is_scene else []

    def _commanded(self, runner: Runner, seed: int, max_steps: int, command: Sequence[float]) -> Episode:
        policy = Policy(self.manifest, runner, seed)
        policy.reset(target_return=self.target_return)
        with self.env.wrapped.following(command) if self.env.is_scene else nullcontext():
            return play(self.env, self.manifest.signature, policy.act, seed, max_steps)

    def export_against(
        self, oracle: Oracle, judge: Judge, target: str, runner: Runner
    ) -> tuple[list[Episode], Check]:
        """The export drives through `Policy.act`, as in production. The original is asked at each step."""
        noise: Arrays = {}
        recorder, policy = _Recorder(oracle, self.target_return, noise), self._policy(runner, noise)
        actions = self.manifest.signature.having(Role.ACTION)
        taken: list[Arrays] = []

        def reset() -> None:
            recorder.reset()
            policy.reset(target_return=self.target_return)

        def act(observation: Any, **keywords: Any) -> Any:
            recorder.see(observation, **keywords)
            try:
                action = recorder.taken = policy.act(observation, **keywords)
            except InputError as error:  # the recorder has accepted the inputs, so the export is at fault
                raise EngineFault(
                    Mismatch(len(taken), "the step", "an action", "refused", str(error))
                ) from error
            parts = flatten(self.manifest.action_space, action)
            taken.append({spec.name: np.array(parts[spec.path])[np.newaxis] for spec in actions})
            return action

        try:
            episodes, seen = self._play(act, reset, noise), recorder.trace()
        except EngineFault as fault:
            return [], Check(target, "closed loop", len(taken), mismatch=fault.args[0])
        expected = Trace(
            seen.inputs, seen.episode_start, {key: seen.outputs[key] for key in taken[0]}, seen.scores
        )
        return episodes, judge.check(target, "closed loop", expected, concatenate(taken))

    def _policy(self, runner: Runner, noise: Arrays) -> Policy:
        has_noise = self.manifest.signature.having(Role.NOISE)
        return Policy(self.manifest, (lambda inputs: runner({**inputs, **noise})) if has_noise else runner)

    def _play(self, act: Callable[..., Any], reset: Callable[[], None], noise: Arrays) -> list[Episode]:
        """Play each episode. Its seed also fixes the noise, which `noise` holds for the present step."""

        def with_next_noise(observation: Any, **keywords: Any) -> Any:
            noise.update(noise_for_checks(self.manifest, 1, rng))
            return act(observation, **keywords)

        played = []
        for seed in range(self.episodes):
            rng = np.random.default_rng(seed)
            reset()
            played.append(play(self.env, self.manifest.signature, with_next_noise, seed, self.max_steps))
        return played


class _Recorder:
    """Follows an episode with the original, and writes down what it would do."""

    def __init__(self, oracle: Oracle, target_return: float | None, noise: Arrays) -> None:
        self._oracle, self._target_return, self._noise = oracle, target_return, noise
        self._reader = InputReader(oracle.manifest)
        self._steps: list[Trace] = []
        self._floats = [x for x in oracle.manifest.signature.having(Role.OBSERVATION) if x.dtype == "float32"]
        self._unrounded: list[Arrays] = []
        self.reset()

    def reset(self) -> None:
        self._state, self._starts = None, True
        self.taken: Any = None  # the last action, where another than the original took it

    def see(self, observation: Any, action_mask: Any, reward: float) -> Arrays:
        keywords = {
            Role.ACTION_MASK: action_mask,
            Role.REWARD: reward,
            Role.TARGET_RETURN: self._target_return,
        }
        # A copy, because some environments reuse their observation's memory.
        inputs = {name: array.copy() for name, array in self._reader.one(observation, keywords).items()}
        step, self._state = self._oracle.step(inputs | self._noise, self._state, taken=self.taken)
        self._steps.append(Trace(step.inputs, np.array([self._starts]), step.outputs, step.scores))
        self._unrounded.append({x.name: np.array([pick(observation, x.path)], float) for x in self._floats})
        self._starts = False
        return step.outputs

    def trace(self) -> Trace:
        return replace(Trace.join(self._steps), unrounded=concatenate(self._unrounded))
