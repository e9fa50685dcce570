"""The order of the checks: against the original at export, and against a trace at any time after."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from policyport.contract.manifest import Manifest
from policyport.contract.reference import Original
from policyport.contract.signature import Role
from policyport.contract.trace import Trace
from policyport.environments import Episode
from policyport.runtime.runners import Runner
from policyport.verification.boundaries import boundary_probes
from policyport.verification.closed_loop import MAX_EPISODE_STEPS, ClosedLoop
from policyport.verification.compare import has_near_ties
from policyport.verification.judge import Judge
from policyport.verification.oracle import Oracle
from policyport.verification.probes import probe_inputs
from policyport.verification.replay import replay
from policyport.verification.report import ORIGINAL, Report
from policyport.verification.sampling import check_distribution, check_same_noise
from policyport.verification.stability import stable_steps

_log = logging.getLogger(__name__)
_MANY_TIES = 0.02
_NO_ENVIRONMENT = "Closed loop and returns: no environment was given (--env)."


@dataclass
class Verifier:
    manifest: Manifest
    runners: dict[str, Runner]
    report: Report
    loop: ClosedLoop | None
    _rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    @property
    def _judge(self) -> Judge:
        return Judge(self.manifest, self.report.tolerance)

    def against_original(self, original: Original) -> Trace:
        """Run every check. Returns the trace that was replayed, with the original's scores."""
        oracle = Oracle(self.manifest, original.reference)
        _log.info("Asking the original")
        trace = self._probe(oracle, original)
        if self.loop and _is_finite(trace):
            _log.info(f"Playing {self.loop.env.name} with the original")
            episodes, rollouts = self.loop.original(oracle)
            self._record(ORIGINAL, episodes)
            first_steps = [steps[: len(trace) // len(episodes)] for steps in rollouts.episodes()]
            trace = Trace.join([rollouts.take(np.concatenate(first_steps)), trace])
        self._replay(trace)
        if self.report.passed and self.manifest.signature.having(Role.NOISE):
            _log.info("Comparing the distributions")
            self.report.checks.append(check_distribution(oracle, self.runners["onnx"], trace, self._rng))
        if self.loop and self.report.passed:
            for target, runner in self.runners.items():
                _log.info(f"Playing {self.loop.env.name} with {target}")
                episodes, check = self.loop.export_against(oracle, self._judge, target, runner)
                self._record(target, episodes)
                self.report.checks.append(check)
        return trace

    def against_trace(self, trace: Trace) -> None:
        self._replay(trace)
        if self.manifest.signature.having(Role.NOISE):
            self.report.not_checked.append("The distribution of the draws: that needs the original.")
        if missing := [
            spec.name for spec in self.manifest.signature.step_outputs if spec.name not in trace.outputs
        ]:
            self.report.not_checked.append(f"{', '.join(missing)}: the trace does not hold them.")
        if self.loop and self.report.passed:
            self.report.not_checked.append(
                "Agreement in closed loop: that needs the original. Returns are shown."
            )
            for target, runner in self.runners.items():
                _log.info(f"Playing {self.loop.env.name} with {target}")
                self._record(target, self.loop.export(runner))

    def _probe(self, oracle: Oracle, original: Original) -> Trace:
        trace = oracle.answer(probe_inputs(self.manifest, original, self._rng))
        if (near_boundaries := boundary_probes(oracle, trace, self._rng)) is not None:
            trace = Trace.join([trace, oracle.answer(near_boundaries)])
        kept = stable_steps(oracle, trace, original.statistics, self.report.tolerance, self._rng)
        if len(kept) < len(trace):
            self.report.not_checked.append(
                f"{len(trace) - len(kept)} of {len(trace)} made-up inputs, on which the original's own "
                "action changes with the last bit of the input."
            )
        trace = trace.take(kept)
        return replace(trace, episode_start=trace.episode_start | (np.arange(len(trace)) == 0))

    def _replay(self, trace: Trace) -> None:
        if self.loop is None:
            self.report.not_checked.append(_NO_ENVIRONMENT)
        for target, runner in self.runners.items():
            _log.info(f"Replaying {len(trace)} steps in {target}")
            self.report.checks += replay(self._judge, target, runner, trace)
        if self.report.passed and self.manifest.signature.having(Role.NOISE):
            self.report.checks += check_same_noise(self._judge, self.runners, trace, self._rng)

    def _record(self, name: str, episodes: list[Episode]) -> None:
        assert self.loop is not None
        self.report.env = self.loop.env.name
        self.report.returns[name] = [episode.total_reward for episode in episodes]
        if not all(episode.finished for episode in episodes):
            self.report.notes.append(f"Episodes of {name} were cut off at {MAX_EPISODE_STEPS} steps.")


def takes_one_action(manifest: Manifest, trace: Trace) -> bool:
    """Whether agreeing on `trace` proves little: the action is fixed, or follows from the mask alone."""
    signature = manifest.signature
    actions = [trace.outputs[spec.name] for spec in signature.having(Role.ACTION)]
    if any(spec.mask_groups for spec in signature.inputs) and trace.scores:
        return all(_has_fixed_ranking(scores) for scores in trace.scores.values())
    return bool(actions) and all((action == action[0]).all() for action in actions)


def often_ties(report: Report) -> bool:
    return any(check.near_ties > _MANY_TIES * check.steps for check in report.checks)


def for_storage(trace: Trace, tolerance: float) -> Trace:
    """`trace` with only the scores that a later replay could need."""
    return replace(trace, scores={name: s for name, s in trace.scores.items() if has_near_ties(s, tolerance)})


def _has_fixed_ranking(scores: np.ndarray) -> bool:
    """Whether no two choices have each beaten the other while both were allowed."""
    for part in np.moveaxis(scores.reshape(len(scores), -1, scores.shape[-1]), 1, 0):
        beaten: dict[int, np.ndarray] = {}
        for row in part:
            winner = int(row.argmax())
            beaten[winner] = beaten.get(winner, False) | np.isfinite(row)
        if any(beaten[a][b] and beaten[b][a] for a in beaten for b in beaten if a != b):
            return False
    return True


def _is_finite(trace: Trace) -> bool:
    return all(np.isfinite(array).all() for array in trace.outputs.values())
