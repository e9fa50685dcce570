"""Rollouts, generalised advantage estimation, and some epochs over each rollout."""

import numpy as np

from policyport.contract.trace import Arrays, concatenate
from policyport.learn.learner import Player
from policyport.runtime.noise import draw_noise

_EPOCHS = 10
_LAMBDA = 0.95
_KEPT = ("sample", "log_prob", "value")


class Ppo(Player):
    STRIDE = 2048

    @staticmethod
    def default_rate(weights: int) -> float:
        return 3e-4

    def learn(self, steps: int) -> None:
        rollout, rewards, next_values, over = self._roll_out(steps)
        values, gamma = rollout.pop("value").astype(float), self.plan.discount
        scale = self._reward_scale(values, discounted(rewards, gamma * ~over))
        advantages = discounted(scale * rewards + gamma * next_values - values, gamma * _LAMBDA * ~over)
        rollout["returns"] = (advantages + values).astype(np.float32)
        rollout["advantage"] = ((advantages - advantages.mean()) / (advantages.std() + 1e-8)).astype(
            np.float32
        )
        size = self.engine.training.batch
        for _ in range(_EPOCHS):
            for rows in np.resize(self.rng.permutation(steps), (-(-steps // size), size)):
                self.update({name: array.take(rows, axis=0) for name, array in rollout.items()})
        self.run.step += steps

    def _roll_out(self, steps: int) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray]:
        """The steps, and for each its reward, the value of what followed, and whether its episode ended."""
        weights, taken = {"weights": self.run.weights}, []
        rewards, last_values, over = np.zeros(steps), np.zeros(steps), np.zeros(steps, bool)
        for at in range(steps):
            outputs = self.engine.act(weights | self.seen | draw_noise(self.engine.noise, 1, self.rng))
            taken.append(self.seen | {name: outputs[name] for name in _KEPT})
            outcome = self.step(self.engine.action(outputs))
            rewards[at], over[at] = outcome.reward, outcome.over or at == steps - 1
            if over[at] and not outcome.terminated:
                last_values[at] = self.engine.act(weights | outcome.after | self.engine.no_noise)["value"][0]
        rollout = concatenate(taken)
        return rollout, rewards, np.where(over, last_values, np.roll(rollout["value"], -1)), over

    def _reward_scale(self, values: np.ndarray, returns: np.ndarray) -> float:
        """Fixed by the first rollout. No checkpoint says how rewards were scaled, but its critic shows it.

        A critic that predicts next to nothing is untrained, and gets returns of about unit size.
        """
        if "reward_scale" not in self.run.memory:
            predicted, seen = (float(np.sqrt(np.mean(x * x))) for x in (values, returns))
            if not np.isfinite(seen):
                return 1.0
            self.run.memory["reward_scale"] = np.array(min(1, max(predicted, 1) / max(seen, 1)), float)
        return float(self.run.memory["reward_scale"])


def discounted(terms: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """`sums[t] = terms[t] + factors[t] * sums[t + 1]`, where a factor of zero ends the sum."""
    sums, later = np.zeros(len(terms)), 0.0
    for at in reversed(range(len(terms))):
        sums[at] = later = terms[at] + (factors[at] * later if factors[at] else 0)
    return sums
