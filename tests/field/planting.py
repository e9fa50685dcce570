"""Deployments with a mistake in them, and the logs that they leave. benchmarks/diagnosis.py uses them too."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

import policyport
from policyport.contract.manifest import Manifest
from policyport.workflows.environments import opened

DEGREES = 180 / np.pi


def late(steps):
    """A filter whose output lags, and which starts each episode with its first value."""

    def start():
        held = deque(maxlen=steps + 1)
        return lambda x: held.append(x) or held[0]

    start.has_memory = True
    return start


def times(factor, *elements):
    return lambda x: x * (np.where(np.isin(range(len(x)), elements), factor, 1) if elements else factor)


@dataclass
class Deployment:
    """Plays a bundle, with `filters` between the sensors and the policy, and the policy and the motors."""

    bundle: object
    env: object
    filters: dict = field(default_factory=dict)  # by tensor
    resets: bool = True
    scene: dict = field(default_factory=dict)

    def log(self, steps=300, episode_steps=150, seed=10):
        """Log the sensors as they are, and the actions as they are sent."""
        policy, rows = policyport.load(self.bundle), []
        with opened(self.env, Manifest.from_json(policy.manifest), **self.scene) as env:
            while len(rows) < steps:
                if self.resets:
                    policy.reset()
                rows += self._episode(policy, env, seed + len(rows), episode_steps)
        return {name: np.array([row[name] for row in rows[:steps]]) for name in rows[0]}

    def _episode(self, policy, env, seed, most):
        filters = {name: x() if hasattr(x, "has_memory") else x for name, x in self.filters.items()}
        obs, rows, is_over = env.reset(seed), [], False

        def passed(name, x):
            return filters[name](x) if name in filters else x

        while not is_over and len(rows) < most:
            if isinstance(obs, dict):
                row, seen = (
                    {f"obs_{k}": x for k, x in obs.items()},
                    {k: passed(f"obs_{k}", x) for k, x in obs.items()},
                )
            else:
                row, seen = {"obs": np.float32(obs)}, passed("obs", np.float32(obs))
            action = passed("action", policy.act(seen))
            rows.append(row | {"action": action, "episode_start": not rows})
            obs, _, is_over = env.step(action)
        return rows


def save_npz(log, path):
    np.savez(path.with_suffix(".npz"), **log)
    return path.with_suffix(".npz")


def columns_of(log):
    flat = {name: np.reshape(x, (len(x), -1)) for name, x in log.items()}
    return {
        f"{name}[{at}]" if log[name].ndim > 1 else name: x[:, at]
        for name, x in flat.items()
        for at in range(x.shape[1])
    }


def save_csv(log, path, number="%.4f", skip=0):
    columns = columns_of(log)
    rows = np.column_stack(list(columns.values()))[skip:]
    np.savetxt(path.with_suffix(".csv"), rows, number, ",", header=",".join(columns), comments="")
    return path.with_suffix(".csv")


def causes(diagnosis):
    return [(finding.input, finding.cause) for finding in diagnosis.findings]
