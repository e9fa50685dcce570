"""Asking the original about made-up inputs, and leaving out those that it cannot take itself."""

from dataclasses import dataclass, field, replace

import numpy as np

from policyport.contract.findings import Finding, not_checked
from policyport.contract.reference import Original
from policyport.contract.trace import Arrays, Trace
from policyport.runtime.runners import Runner
from policyport.verification.boundaries import boundary_probes
from policyport.verification.oracle import Oracle, OutsideDomain, PastTheLimit
from policyport.verification.probes import exact_inputs, large_integers, nearby_inputs, probe_inputs
from policyport.verification.stability import stable_steps

FEWEST_STEPS = 24  # with fewer usable inputs, agreeing on them proves too little


@dataclass
class Prober:
    """Collects the steps on which exports are compared. Only the original's answers leave one out."""

    oracle: Oracle
    original: Original
    tolerance: float
    rng: np.random.Generator
    onnx: Runner
    errors: list[OutsideDomain] = field(default_factory=list)
    _asked: int = 0
    _outside: int = 0
    _past_the_limit: int = 0
    _unstable: int = 0

    def run(self, real: Arrays) -> list[Trace]:
        """Ask about every kind of probe. `real` holds inputs that the policy is known to meet, if any."""
        manifest, original, rng = self.oracle.manifest, self.original, self.rng
        found = self._answered(probe_inputs(manifest, original, rng))
        if self._outside and real:
            found += self._answered(nearby_inputs(manifest, original, real, rng))
        if found:
            found += self._answered(boundary_probes(self.oracle, Trace.join(found), rng))
        parts = self._stable(found + self._answered(large_integers(manifest, original, rng)))
        return parts + self._stable(self._answered(exact_inputs(manifest, original, rng)), are_exact=True)

    def ask(self, probes: Trace | None) -> list[Trace]:
        """Ask about further probes."""
        return self._stable(self._answered(probes))

    @property
    def findings(self) -> list[Finding]:
        reasons = {
            "the original itself fails or gives NaN": self._outside - self._past_the_limit,
            "a loop passes its limit, and the files give no action": self._past_the_limit,
            "the original's own action changes with the last bit of the input": self._unstable,
        }
        return [
            not_checked("inputs-left-out", f"{count} of {self._asked} made-up inputs, on which {why}.")
            for why, count in reasons.items()
            if count
        ]

    def _answered(self, probes: Trace | None) -> list[Trace]:
        if probes is None:
            return []
        answers = self.oracle.answer(probes)
        self._asked += len(probes)
        self._outside += len(probes) - len(answers.kept)
        self._past_the_limit += sum(isinstance(error, PastTheLimit) for error in answers.errors)
        self.errors += answers.errors[:1]
        return answers.steps

    def _stable(self, steps: list[Trace], are_exact: bool = False) -> list[Trace]:
        if not steps:
            return []
        trace, statistics = Trace.join(steps), self.original.statistics
        kept = stable_steps(
            self.oracle, trace, statistics, self.tolerance, self.rng, self.onnx, are_exact=are_exact
        )
        self._unstable += len(trace) - len(kept)
        if not len(kept):
            return []
        stable = trace.take(kept)
        return [replace(stable, episode_start=stable.episode_start | (np.arange(len(kept)) == 0))]
