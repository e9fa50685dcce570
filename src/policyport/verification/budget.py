"""How many steps the checks can afford. It rests on the policy's size alone, so it is the same anywhere."""

import math
from dataclasses import dataclass

from policyport.contract.findings import Finding, note
from policyport.contract.manifest import Manifest

LONG_EPISODE = 2000  # steps
# Multiplications in each target: on made-up inputs, in the long episode, and in any other episode or check.
_FOR_INPUTS, _FOR_THE_LONG_EPISODE, _FOR_A_CHECK = 2e10, 1e12, 2e11
_USUAL_INPUTS = 256
SMALLEST_SHARE = 0.2
_FEWEST_STEPS = 50


@dataclass(frozen=True)
class Budget:
    work: int = 0  # of one run of the network
    steps_per_plan: int = 1

    @staticmethod
    def of(manifest: Manifest) -> "Budget":
        return Budget(manifest.work, manifest.steps_per_plan)

    @property
    def share(self) -> float:
        """Give the share of the usual made-up inputs, draws and trials to make."""
        return max(min(_FOR_INPUTS / _USUAL_INPUTS / max(self.work, 1), 1), SMALLEST_SHARE)

    def some(self, usual: int) -> int:
        return math.ceil(usual * self.share)

    @property
    def runs(self) -> int:
        """Say how often one check can run the network."""
        return int(_FOR_A_CHECK / max(self.work, 1))

    def episode_steps(self, usual: int) -> int:
        return min(usual, max(self.runs * self.steps_per_plan, _FEWEST_STEPS))

    @property
    def long_episode(self) -> int:
        affordable = int(_FOR_THE_LONG_EPISODE / max(self.work, 1))
        return min(LONG_EPISODE, max(affordable, _FEWEST_STEPS, 2 * self.steps_per_plan + 1))

    def findings(self, steps: int) -> list[Finding]:
        text = (
            f"This policy is costly, at about {self.work / 1e6:,.0f} million multiplications for a "
            f"{'plan' if self.steps_per_plan > 1 else 'step'}. So the checks tried every kind of input, but "
            f"only {self.share:.0%} of the usual number: {steps} steps."
        )
        return [note("budget", text)] if self.share < 1 else []
