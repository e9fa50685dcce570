"""The order of the checks: against the original at export, and against a trace at any time after."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np

from policyport.contract.errors import InputError, VerificationError
from policyport.contract.findings import left_to_user, not_checked, note
from policyport.contract.manifest import Manifest
from policyport.contract.readings import usual_readings
from policyport.contract.reference import Original, Witness
from policyport.contract.settings import MAX_ITERATIONS
from policyport.contract.signature import Role
from policyport.contract.spaces import describe, has_range, leaves
from policyport.contract.trace import Trace
from policyport.contract.walks import other_falls, summary, walk_warnings
from policyport.environments import Environment, Episode
from policyport.runtime.runners import Runner
from policyport.verification import long_run
from policyport.verification.branches import BranchChecks, Branches
from policyport.verification.budget import SMALLEST_SHARE, Budget
from policyport.verification.closed_loop import ClosedLoop
from policyport.verification.compare import has_near_ties
from policyport.verification.float64 import check_float64
from policyport.verification.infinity import limit_infinity, original_actor, target_actor
from policyport.verification.judge import Judge
from policyport.verification.oracle import Answers, Oracle, OutsideDomain
from policyport.verification.probing import FEWEST_STEPS, Prober
from policyport.verification.real_steps import first_steps
from policyport.verification.replay import replay, replay_alone, replay_drawn
from policyport.verification.report import ORIGINAL, Check, Mismatch, Report
from policyport.verification.sampling import (
    check_distribution,
    check_given_noise,
    check_same_noise,
    drawn_steps,
)
from policyport.verification.stability import unstable_steps

_log = logging.getLogger(__name__)
_MANY_TIES = 0.02
_FEWEST_REAL_STEPS = 64  # to keep in the trace, if there are that many
_NOT_AS_RECORDED = (
    "the export acts like the policy that you passed, but that is not the policy that was recorded. It lacks "
    "a step, such as a normaliser, a clip or the scaling of actions; or the recorded one drew at random; "
    "or the recording is rounded, which only `policyport verify --trace` allows for."
)
_USE_A_HEAD = "To build the bounds in, pass --head clip, tanh or rescale."
_NO_ENVIRONMENT = not_checked("no-environment", "Closed loop and returns: no environment was given (--env).")
_NO_CLOSED_LOOP = not_checked(
    "closed-loop", "Agreement in closed loop: that needs the original. Returns are shown."
)
_NO_DISTRIBUTION = not_checked("distribution", "The distribution of the draws: that needs the original.")
_NO_DRAWS = not_checked("draws", "The draws: that trace holds no steps with real noise from an export.")


@dataclass
class Verifier:
    manifest: Manifest
    runners: dict[str, Runner]
    report: Report
    loop: ClosedLoop | None
    recording: Trace | None = None  # of the real policy, from --trace
    _rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    @property
    def budget(self) -> Budget:
        return Budget.of(self.manifest)

    @property
    def _has_separate_draws(self) -> bool:
        """Whether the policy samples, and the steps that it is compared on have only neutral noise."""
        return bool(self.manifest.signature.having(Role.NOISE)) and not self.manifest.needs_noise

    @property
    def _judge(self) -> Judge:
        return Judge(self.manifest, self.report.tolerance)

    def against_original(self, original: Original, branches: Branches | None = None) -> Trace:
        """Run every check. Returns the trace that was replayed, with the original's scores."""
        has_limit = self.manifest.may_give_no_action and any(
            x.name == MAX_ITERATIONS.name for x in self.manifest.facts
        )
        oracle = Oracle(self.manifest, original.reference, self.runners["onnx"] if has_limit else None)
        sides = BranchChecks(branches, self._judge, original, self._rng) if branches else None
        self.report.witness += [original.witness.value, *original.more_witnesses]
        recorded = oracle.answer(self.recording) if self.recording else None
        played = self._rollouts(oracle)
        self.report.checks += check_float64(self._judge, oracle, original, played, self.recording)
        _refuse_lost_infinity(played, self.recording, recorded)
        real = ([played] if played else []) + (recorded.steps if recorded else [])
        measured = {} if self.manifest.controller else original.statistics  # a controller's are made up
        self.report.readings = usual_readings(
            self.manifest.signature, measured, Trace.join(real) if real else None
        )
        trace = self._with_probes(oracle, original, real, sides)
        self.report.add(*self.budget.findings(len(trace)))
        self._replay(trace)
        if self.recording and recorded and self.report.passed:
            is_whole = len(recorded.kept) == len(self.recording)
            scores = Trace.join(recorded.steps).scores if is_whole else {}
            self.against_recording(replace(self.recording, scores=scores))
        episode = self._long_episode(oracle, original, trace) if self.report.passed else None
        if sides and self.report.passed:
            self._cover_branches(sides, trace, episode, has_limit)
        if self.report.passed and self._has_separate_draws:
            uses_all = not branches and self.manifest.steps_per_plan == 1
            trace = self._compare_draws(oracle, original, trace, uses_all)
        if self.report.passed:
            onnx = {"onnx": self.runners["onnx"]}
            limit_infinity(self.manifest, original_actor(oracle), onnx, trace, self.report, ())
        if self.loop and self.report.passed:
            _note_bounds(self.manifest, self.loop.env, trace, self.report)
            for target, runner in self.runners.items():
                _log.info(f"Playing {self.loop.env.name} with {target}")
                episodes, check = self.loop.export_against(oracle, self._judge, target, runner)
                self.report.checks.append(check)
                if episodes:
                    self.record(target, episodes)
        return trace

    def against_trace(self, trace: Trace) -> None:
        signature = self.manifest.signature
        self._replay(trace)
        if self._has_separate_draws:
            self.report.add(_NO_DISTRIBUTION if trace.drawn else _NO_DRAWS)
        if missing := ", ".join(x.name for x in signature.step_outputs if x.name not in trace.outputs):
            self.report.add(not_checked("not-in-trace", f"{missing}: the trace does not hold them."))
        if self.loop and self.report.passed:
            self.report.add(_NO_CLOSED_LOOP)
            for target, runner in self.runners.items():
                _log.info(f"Playing {self.loop.env.name} with {target}")
                self.record(target, self.loop.export(runner))

    def with_real_noise(self, trace: Trace) -> Trace:
        """Give a sampling policy's trace steps with real noise, if it has none, and replay those."""
        if trace.drawn or not (self.report.passed and self._has_separate_draws):
            return trace
        trace = replace(trace, drawn=drawn_steps(self._judge, self.runners["onnx"], trace, self._rng))
        for target, runner in self.runners.items():
            if target != "onnx":  # which has just written them
                self.report.checks += replay_drawn(self._judge, target, runner, trace)
        return trace

    def limit_infinity(self, trace: Trace, reduced: Collection[str]) -> None:
        """Try infinite readings in the other targets. Within its own limits, onnx stands for the original."""
        if self.report.passed and self.manifest.kind == "policy":
            witness = target_actor(self.manifest, self.runners["onnx"], self.report.infinity.get("onnx"))
            others = {name: runner for name, runner in self.runners.items() if name != "onnx"}
            limit_infinity(self.manifest, witness, others, trace, self.report, reduced)

    def against_recording(self, recording: Trace) -> None:
        """Replay the real policy's steps in targets that agree with the policy as it was passed."""
        self.report.witness.append(Witness.RECORDING.value)
        for target, runner in self.runners.items():
            _log.info(f"Replaying the recording in {target}")
            check = replay_alone(self._judge, target, runner, recording)
            cause = check.mismatch and replace(check.mismatch, cause=_NOT_AS_RECORDED)
            self.report.checks.append(replace(check, name="recording", mismatch=cause))
            self.report.checks += replay_drawn(self._judge, target, runner, recording)

    def _rollouts(self, oracle: Oracle) -> Trace | None:
        """Let the original play, if there is an environment. Returns its steps."""
        if self.loop is None:
            return None
        _log.info(f"Playing {self.loop.env.name} with the original")
        rollouts = self.loop.original(oracle)
        self.record(ORIGINAL, rollouts.episodes)
        return rollouts.trace

    def _with_probes(
        self, oracle: Oracle, original: Original, real: list[Trace], sides: BranchChecks | None
    ) -> Trace:
        """Join the first steps of the `real` episodes with the original's answers on made-up inputs."""
        _log.info("Asking the original")
        prober = Prober(oracle, original, self.report.tolerance, self._rng, self.runners["onnx"])
        known = Trace.join(real) if real else None
        parts = prober.run(known.inputs if known else dict(original.example))
        if known:
            parts.insert(0, first_steps(known, max(sum(map(len, parts)), _FEWEST_REAL_STEPS)))
        if (usable := sum(map(len, parts))) < FEWEST_STEPS:
            self._refuse(usable, prober.errors, has_real_inputs=bool(known))
        if sides:
            _log.info("Looking for each side of each branch")
            parts += prober.ask(sides.probes(Trace.join(parts)))
        self.report.add(*prober.findings)
        return Trace.join(parts)

    def _long_episode(self, oracle: Oracle, original: Original, trace: Trace) -> Trace | None:
        """Compare one long episode, if the policy has state. Returns as much of it as could be compared."""
        if not self.manifest.signature.state_pairs:
            return None
        _log.info("Playing a long episode with the original")
        episode = long_run.ask_to_the_end(
            oracle, long_run.long_inputs(trace, self.budget.long_episode, self._rng)
        )
        if episode is None:
            return None
        why = (
            "the original itself fails" if len(episode) < self.budget.long_episode else "the budget is spent"
        )
        checks = self._play_long(episode, self.runners)
        if late := [x.mismatch.step for x in checks if x.mismatch and x.mismatch.step]:
            # Rounding may have grown until the original does not agree with itself.
            so_far, tolerance = long_run.first(episode, min(late) + 1), self.report.tolerance
            unstable = unstable_steps(
                oracle, so_far, original.statistics, tolerance, self._rng, self.runners["onnx"]
            )
            if unstable.any():
                episode = long_run.first(episode, max(int(unstable.argmax()), 1))
                checks, why = (
                    self._play_long(episode, self.runners),
                    "the original's own rounding has grown too far",
                )
        self.report.checks += checks
        if len(episode) < Budget().long_episode:
            self.report.add(
                not_checked("long-episode", f"An episode past step {len(episode):,}, where {why}.")
            )
        return episode

    def _play_long(self, episode: Trace, runners: Mapping[str, Runner]) -> list[Check]:
        checks = []
        for target, runner in runners.items():
            _log.info(f"Replaying {len(episode):,} steps of one episode in {target}")
            checks.append(long_run.check_episode(self._judge, target, runner, episode))
        return checks

    def probe_integer_state(self, trace: Trace, ranges: Mapping[str, tuple[int, int]]) -> None:
        if ranges and self.report.passed:
            self.report.checks += long_run.check_integer_state(
                self._judge, self.runners, trace, ranges, self._rng
            )

    def _cover_branches(
        self, sides: BranchChecks, trace: Trace, episode: Trace | None, has_limit: bool
    ) -> None:
        _log.info("Covering the branches")
        for steps in filter(None, (trace, episode)):
            sides.count(steps)
        self.report.checks += sides.force(trace, scouts=has_limit)
        self.report.branches = sides.coverage
        self.report.add(*sides.findings)

    def _compare_draws(self, oracle: Oracle, original: Original, trace: Trace, uses_all: bool) -> Trace:
        """Hold the ONNX file's draws to the original's. Returns the trace with steps that have real noise."""
        _log.info("Comparing the draws")
        trace, paired = self.with_real_noise(trace), None
        if original.drawing and trace.drawn:
            paired = check_given_noise(self._judge, oracle, original.drawing, trace.drawn, uses_all)
        self.report.checks += [paired] if paired else []
        # Where the same noise gives the same action, only the kind of noise is left for the draws to show.
        share = min(self.budget.share, SMALLEST_SHARE if paired else 1)
        self.report.checks.append(check_distribution(oracle, self.runners["onnx"], trace, self._rng, share))
        return trace

    def _refuse(self, usable: int, errors: list[OutsideDomain], has_real_inputs: bool) -> NoReturn:
        problem = f"{errors[0]}" if errors else "the original itself gives NaN or infinity."
        fix = "Check its weights"
        if not has_real_inputs:
            fix += ", or show it real inputs with --env or --trace"
        cause = f"{problem} Only {usable} inputs are left, and a proof needs {FEWEST_STEPS}. {fix}."
        if errors:
            raise InputError(cause) from errors[0].__cause__
        mismatch = Mismatch(0, "the action", "NaN or infinity", "not compared", cause)
        self.report.checks.append(Check("onnx", "usable inputs", usable, mismatch=mismatch))
        raise VerificationError(f"Verification failed: {cause}", self.report)

    def _replay(self, trace: Trace) -> None:
        if self.loop is None:
            self.report.add(_NO_ENVIRONMENT)
        for target, runner in self.runners.items():
            _log.info(f"Replaying {len(trace)} steps in {target}")
            self.report.checks += replay(self._judge, target, runner, trace)
            self.report.checks += replay_drawn(self._judge, target, runner, trace)
        if self.report.passed and self._has_separate_draws:
            self.report.checks += check_same_noise(self._judge, self.runners, trace, self._rng)

    def walk_other_commands(self) -> None:
        """In a scene, have the ONNX file stand, turn, and follow the ends of the command's ranges."""
        if self.loop and self.report.passed and self.report.walks:
            _log.info("Walking with other commands")
            walks = self.loop.other_walks(self.runners["onnx"])
            self.report.other_walks = [summary([walk]) for walk in walks]
            self.report.add(*other_falls(walks, self.loop.env.name))

    def record(self, name: str, episodes: list[Episode]) -> None:
        assert self.loop is not None
        self.report.env = self.loop.env.name
        self.report.returns[name] = [episode.total_reward for episode in episodes]
        if walks := [episode.walk for episode in episodes if episode.walk]:
            if not self.report.walks:  # the others walk alike
                self.report.add(*self.loop.env.findings, *walk_warnings(walks, self.loop.env.name))
            self.report.walks[name] = summary(walks) | {"paths": [walk.path for walk in walks]}
        if not all(episode.finished for episode in episodes):
            text = f"Episodes of {name} were cut off at {self.loop.max_steps} steps."
            self.report.add(note("episodes-cut-off", text))


def _refuse_lost_infinity(played: Trace | None, recording: Trace | None, recorded: Answers | None) -> None:
    # An argmax of NaN is an ordinary index, so the files could agree on actions that mean nothing.
    lost = 0
    if played:
        has_nan = [np.isnan(x).reshape(len(x), -1).any(axis=1) for x in played.scores.values()]
        lost += int(np.sum(~played.is_finite() & np.any(has_nan, axis=0)))
    if recording and recorded:
        lost += len(np.setdiff1d(np.flatnonzero(~recording.is_finite()), recorded.kept))
    if lost:
        raise InputError(
            f"{lost} real observations hold infinity, which the original policy turns into NaN, so its "
            "actions on them mean nothing. Clamp the readings, in the policy or in the environment."
        )


def takes_one_action(manifest: Manifest, trace: Trace) -> bool:
    """Say whether agreeing on `trace` proves little: the action is fixed, or follows from the mask."""
    signature = manifest.signature
    actions = [trace.outputs[spec.name] for spec in signature.having(Role.ACTION)]
    if any(spec.mask_groups for spec in signature.inputs) and trace.scores:
        return all(_has_fixed_ranking(scores) for scores in trace.scores.values())
    return bool(actions) and all((action == action[0]).all() for action in actions)


def often_ties(report: Report) -> bool:
    return any(check.near_ties > _MANY_TIES * check.steps for check in report.checks)


def for_storage(trace: Trace, tolerance: float) -> Trace:
    """Return `trace` with only the scores that a later replay could need."""
    return replace(trace, scores={name: s for name, s in trace.scores.items() if has_near_ties(s, tolerance)})


def _has_fixed_ranking(scores: np.ndarray) -> bool:
    """Say whether no two choices have each beaten the other while both were allowed."""
    for part in np.moveaxis(scores.reshape(len(scores), -1, scores.shape[-1]), 1, 0):
        beaten: dict[int, np.ndarray] = {}
        for row in part:
            winner = int(row.argmax())
            beaten[winner] = beaten.get(winner, False) | np.isfinite(row)
        if any(beaten[a][b] and beaten[b][a] for a in beaten for b in beaten if a != b):
            return False
    return True


def _note_bounds(manifest: Manifest, env: Environment, trace: Trace, report: Report) -> None:
    """Leave the bounds to the user where the original states none, and leaves the environment's itself."""
    ours, theirs = leaves(manifest.action_space), leaves(env.action_space)
    advice = _USE_A_HEAD if Witness.OWN in report.witness else ""
    for spec in manifest.signature.having(Role.ACTION):
        space, actions = theirs[spec.path], trace.outputs[spec.name]
        slack = report.tolerance * np.maximum(np.abs(actions), 1)
        is_outside = (actions < space.low - slack) | (actions > space.high + slack)
        if is_outside.any() and not has_range(ours[spec.path]).all():
            text = (
                f"The original's own {spec.name} runs from {actions.min():.3g} to {actions.max():.3g}, "
                f"outside the bounds of {env.name}, {describe(space)}."
            )
            report.add(note("outside-bounds", text, advice))
            report.add(left_to_user("outside-bounds", f"keeping {spec.name} within its bounds"))
