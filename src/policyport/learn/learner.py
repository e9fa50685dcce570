"""What every learner has: the state of its run, and for most an environment to play in."""

import math
import statistics
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from policyport.contract.signature import Role
from policyport.contract.trace import Arrays
from policyport.environments import Environment, play
from policyport.learn.trainer import Engine
from policyport.runtime.inputs import InputReader
from policyport.verification.closed_loop import MAX_EPISODE_STEPS

EVALUATION_EPISODES = 10
_EVALUATION_SEEDS = 2**30  # training draws its seeds below this


@dataclass(frozen=True)
class Plan:
    steps: int
    seed: int
    learning_rate: float
    discount: float


@dataclass
class Run:
    """All that outlives an interruption."""

    weights: np.ndarray
    optimizer: np.ndarray
    best_weights: np.ndarray
    memory: Arrays = field(default_factory=dict)  # the learner's own
    step: int = 0
    updates: int = 0
    skipped: int = 0
    first_score: float = math.nan
    best_score: float = math.nan
    best_step: int = 0
    scored_step: int = -1


class Learner(ABC):
    STRIDE: int  # how many steps `learn` is asked for at a time
    SCORE: str  # what `score` measures
    SIGN = 1  # of a change in the score that is for the better

    def __init__(self, engine: Engine, run: Run, plan: Plan) -> None:
        self.engine, self.run, self.plan = engine, run, plan
        self.rng = np.random.default_rng([plan.seed, run.step])
        self.recent: deque[float] = deque(maxlen=10)  # scores as they come up while learning

    @staticmethod
    def default_rate(weights: int) -> float:
        """The learning rate at the start, for a network of that many weights."""
        return 1e-3

    @abstractmethod
    def learn(self, steps: int) -> None: ...

    @abstractmethod
    def score(self) -> float:
        """How good the present weights are."""

    def update(self, batch: Arrays) -> float:
        """One training step, at a rate that falls to a tenth over the run. Returns the loss."""
        run = self.run
        rate = np.array([self.plan.learning_rate * (1 - 0.9 * run.step / self.plan.steps)], np.float32)
        outputs = self.engine.step(
            {"weights": run.weights, "optimizer": run.optimizer, **batch, "learning_rate": rate}
        )
        run.weights, run.optimizer = outputs["next_weights"], outputs["next_optimizer"]
        run.updates += 1
        run.skipped += int(outputs["skipped"][0])
        return float(outputs["loss"][0])


class Outcome(NamedTuple):
    reward: float
    after: Arrays  # what was seen next; after a termination, the step's own observation stands in
    terminated: bool
    over: bool  # terminated, or cut off by a time limit


class Player(Learner):
    """Learns in one environment, and is scored in another so that no episode is disturbed."""

    SCORE = "return"

    def __init__(self, engine: Engine, run: Run, plan: Plan, env: Environment, test_env: Environment) -> None:
        super().__init__(engine, run, plan)
        self._env, self._test_env = env, test_env
        self._reader = InputReader(engine.manifest)
        self._masks = engine.manifest.signature.having(Role.ACTION_MASK)
        self.seen: Arrays = {}
        self._total = 0.0
        self._start_episode()

    def step(self, action: Any) -> Outcome:
        """Take the action, and start the next episode if this one is over."""
        observation, reward, over = self._env.step(action)
        terminated = over and not self._env.was_cut_off
        outcome = Outcome(reward, self.seen if terminated else self._read(observation), terminated, over)
        self.seen, self._total = outcome.after, self._total + reward
        if over:
            self.recent.append(self._total)
            self._start_episode()
        return outcome

    def score(self) -> float:
        fixed = {"weights": self.run.weights, **self.engine.no_noise}

        def act(observation: Any, action_mask: Any, reward: float) -> Any:
            seen = self._reader.one(observation, {Role.ACTION_MASK: action_mask})
            return self.engine.action(self.engine.act(fixed | seen))

        seeds = range(_EVALUATION_SEEDS, _EVALUATION_SEEDS + EVALUATION_EPISODES)
        signature = self.engine.manifest.signature
        return statistics.fmean(
            play(self._test_env, signature, act, x, MAX_EPISODE_STEPS).total_reward for x in seeds
        )

    def _start_episode(self) -> None:
        self.seen, self._total = self._read(self._env.reset(int(self.rng.integers(_EVALUATION_SEEDS)))), 0.0

    def _read(self, observation: Any) -> Arrays:
        mask = self._env.action_mask(self._masks[0].shape) if self._masks else None
        # A copy, because some environments reuse their observation's memory.
        return {name: x.copy() for name, x in self._reader.one(observation, {Role.ACTION_MASK: mask}).items()}
