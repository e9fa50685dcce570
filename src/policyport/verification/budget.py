"""How many steps the checks can afford. It rests on the policy's size alone, so it is the same anywhere."""

import math
from dataclasses import dataclass

from policyport.contract.findings import Finding, note

LONG_EPISODE = 2000  # steps
# Multiplications in each target: on made-up inputs, in each episode of an environment, and in the long one.
_FOR_INPUTS, _FOR_AN_EPISODE, _FOR_THE_LONG_EPISODE = 2e10, 2e11, 1e12
_USUAL_INPUTS = 256
SMALLEST_SHARE = 0.2
_FEWEST_STEPS = 50


@dataclass(frozen=True)
class Budget:
    work: int = 0  # of one step

    @property
    def share(self) -> float:
        """Give the share of the usual made-up inputs, draws and trials to make."""
        return max(min(_FOR_INPUTS / _USUAL_INPUTS / max(self.work, 1), 1), SMALLEST_SHARE)

    def some(self, usual: int) -> int:
        return math.ceil(usual * self.share)

    def episode_steps(self, usual: int) -> int:
        return self._steps(usual, _FOR_AN_EPISODE)

    @property
    def long_episode(self) -> int:
        return self._steps(LONG_EPISODE, _FOR_THE_LONG_EPISODE)

    def findings(self, steps: int) -> list[Finding]:
        text = (
            f"A step costs about as much as {self.work / 1e6:,.0f} million multiplications, so the checks "
            f"made {self.share:.0%} of their usual inputs, of every kind: the trace has {steps} steps."
        )
        return [note("budget", text)] if self.share < 1 else []

    def _steps(self, usual: int, multiplications: float) -> int:
        return min(usual, max(int(multiplications / max(self.work, 1)), _FEWEST_STEPS))
