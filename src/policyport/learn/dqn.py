"""Epsilon-greedy play into a replay buffer of n-step transitions."""

from collections import deque
from typing import Any

import numpy as np

from policyport.contract.signature import Role
from policyport.contract.spaces import leaves
from policyport.contract.trace import Arrays
from policyport.contract.training import FORBIDDEN, action_of, scores_name
from policyport.learn.learner import Outcome, Player

_LOOKAHEAD = 3
_SMALL_NETWORK = 5000
_CAPACITY, _MOST_BYTES = 100_000, 2**29
_WARM_UP = 1000  # transitions before the first update, or a tenth of a shorter run
_STEPS_PER_UPDATE = 2
_LAST_EPSILON, _EXPLORING_SHARE = 0.05, 0.15


class Dqn(Player):
    STRIDE = 500

    @staticmethod
    def default_rate(weights: int) -> float:
        """Adam moves every weight by about the rate, so a larger network needs a smaller one."""
        return 2.5e-3 * min(1, (_SMALL_NETWORK / weights) ** 0.5)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        manifest, ports = self.engine.manifest, self.engine.training.batch_ports
        (spec,) = manifest.signature.having(Role.ACTION)
        self._action, self._scores = spec.name, scores_name("dqn", spec)
        self._space = leaves(manifest.action_space)[spec.path]
        self._pending: deque[tuple[Arrays, float]] = deque()
        row_bytes = sum(np.empty(port.shape[1:], port.dtype).nbytes for port in ports)
        self._capacity = max(1, min(_CAPACITY, _MOST_BYTES // row_bytes))
        self._buffer = {port.name: np.empty((self._capacity, *port.shape[1:]), port.dtype) for port in ports}
        self._added = int(self.run.memory.get("added", 0))
        for name, array in self._buffer.items():
            array[: self._held] = self.run.memory.get(f"buffer/{name}", 0)

    @property
    def _held(self) -> int:
        return min(self._added, self._capacity)

    def learn(self, steps: int) -> None:
        run, warm_up = self.run, min(_WARM_UP, self.plan.steps // 10)
        for _ in range(steps):
            outputs = self.engine.act({"weights": run.weights, **self.seen})
            if self.rng.random() < max(_LAST_EPSILON, 1 - run.step / (_EXPLORING_SHARE * self.plan.steps)):
                outputs[self._action] = self._any_allowed(outputs[self._scores])
            taken = self.seen | {self._action: outputs[self._action]}
            self._remember(taken, self.step(self.engine.action(outputs)))
            run.step += 1
            if self._added > warm_up and run.step % _STEPS_PER_UPDATE == 0:
                rows = self.rng.integers(self._held, size=self.engine.training.batch)
                self.update({name: array.take(rows, axis=0) for name, array in self._buffer.items()})
        run.memory = {f"buffer/{name}": array[: self._held] for name, array in self._buffer.items()}
        run.memory["added"] = np.array(self._added)

    def _any_allowed(self, scores: np.ndarray) -> np.ndarray:
        ranks = self.rng.random(scores.shape) + (scores > FORBIDDEN / 2)
        return action_of(ranks.argmax(axis=-1), self._space, self.engine.training.choices)

    def _remember(self, taken: Arrays, outcome: Outcome) -> None:
        """A step is stored once the next few rewards are known, or the episode is over."""
        self._pending.append((taken, outcome.reward))
        while self._pending and (outcome.over or len(self._pending) == _LOOKAHEAD):
            gamma = self.plan.discount
            row: dict[str, Any] = {
                "reward": sum(reward * gamma**ahead for ahead, (_, reward) in enumerate(self._pending)),
                "discount": 0 if outcome.terminated else gamma ** len(self._pending),
                **{f"next_{name}": x[0] for name, x in outcome.after.items()},
                **{name: x[0] for name, x in self._pending.popleft()[0].items()},
            }
            for name, array in self._buffer.items():
                array[self._added % self._capacity] = row[name]
            self._added += 1
