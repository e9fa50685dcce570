"""Fitting the actions of a trace, with a tenth of it held out to choose the weights by."""

import numpy as np

from policyport.contract.trace import Trace
from policyport.learn.learner import Learner, Plan, Run
from policyport.learn.trainer import Engine

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 4096
_ENOUGH_TO_SPLIT = 500  # from fewer steps, a tenth would be too noisy a judge


class Imitation(Learner):
    STRIDE = 50
    SCORE, SIGN = "loss", -1

    def __init__(self, engine: Engine, run: Run, plan: Plan, trace: Trace) -> None:
        super().__init__(engine, run, plan)
        arrays = trace.inputs | trace.outputs
        self._shown = {port.name: arrays[port.name] for port in engine.training.batch_ports}
        order = np.random.default_rng(plan.seed).permutation(len(trace))
        held_out = min(int(len(trace) * _HELD_OUT_SHARE), _MOST_HELD_OUT) * (len(trace) >= _ENOUGH_TO_SPLIT)
        self._fitted, self._judged = order[held_out:], order[:held_out] if held_out else order

    def learn(self, steps: int) -> None:
        for _ in range(steps):
            rows = self.rng.choice(self._fitted, self.engine.training.batch)
            self.recent.append(self.update({name: x.take(rows, axis=0) for name, x in self._shown.items()}))
            self.run.step += 1

    def score(self) -> float:
        """The step gives the loss, and its other results are dropped."""
        run, size = self.run, self.engine.training.batch
        state = {"weights": run.weights, "optimizer": run.optimizer, "learning_rate": np.zeros(1, np.float32)}
        batches = np.resize(self._judged, (-(-len(self._judged) // size), size))
        steps = (
            self.engine.step(state | {name: x[rows] for name, x in self._shown.items()}) for rows in batches
        )
        return float(np.mean([outputs["loss"][0] for outputs in steps]))
