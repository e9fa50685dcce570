"""From a bundle with train/ to a new bundle that has learned more, with no training framework."""

import hashlib
import logging
import math
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policyport.bundle.folders import free_of_folders
from policyport.bundle.reading import Bundle, open_bundle
from policyport.bundle.staging import staged
from policyport.contract.errors import InputError
from policyport.contract.manifest import MANIFEST_FILE, Manifest
from policyport.contract.signature import Role
from policyport.contract.spaces import leaves
from policyport.contract.trace import Trace
from policyport.contract.values import as_rows
from policyport.environments import Environment
from policyport.files.arrays import read_trace
from policyport.files.paths import without_folders
from policyport.files.reading import PathLike, as_path, sha256
from policyport.frontends.patches import own_randomness, quiet
from policyport.learn.dqn import Dqn
from policyport.learn.imitation import Imitation
from policyport.learn.learner import Learner, Plan, Run
from policyport.learn.ppo import Ppo
from policyport.learn.schedule import Checkpoint, drive
from policyport.learn.trainer import Engine
from policyport.verification.report import Report
from policyport.workflows.checking import check_playable
from policyport.workflows.environments import opened
from policyport.workflows.trust import require_trusted
from policyport.workflows.tuned import Base

_log = logging.getLogger(__name__)
_LEARNERS: dict[str, type[Learner]] = {"dqn": Dqn, "ppo": Ppo, "imitation": Imitation}
_DEFAULT_STEPS = {"dqn": 100_000, "ppo": 100_000, "imitation": 5_000}
_BAR_WIDTH, _UPDATES_SHOWN = 20, 50


@dataclass(frozen=True)
class Tuned:
    tuned_from: dict[str, Any]  # as in the new manifest
    resumed_at: int  # the step that an interrupted run had reached, or 0
    report: Report


def finetune(
    bundle: PathLike,
    out: PathLike,
    *,
    env: Any = None,
    trace: PathLike | None = None,
    steps: int | None = None,
    target: str = "onnx",
    seed: int = 0,
    learning_rate: float | None = None,
    discount: float = 0.99,
    trust: bool = False,
) -> Tuned:
    """Keep training a bundle that was exported with `train`. The same call resumes an interrupted run.

    Args:
        bundle: The folder that `export` wrote.
        out: The tuned bundle's folder, which may be the same.
        env: A Gymnasium id or a factory to learn in.
        trace: For imitation, the recorded actions to fit.
        steps: Steps of the environment, or for imitation updates.
        target: The engine that learns.
        trust: Compile and run the bundle's C even if this machine did not write it.

    Returns:
        What was learned from what, and the report on the new bundle.

    Raises:
        InputError: The bundle cannot learn, or not from what was given.
        VerificationError: A file does not act as the learned weights do.
    """
    trace = None if trace is None else as_path(trace)
    with quiet(), own_randomness(seed % 2**32), ExitStack() as stack:
        staging = stack.enter_context(staged(out))  # first: `out` may be `bundle`, which reading locks
        _log.info(f"Loading {target}")
        with open_bundle(bundle) as parent, free_of_folders(parent) as stored:
            require_trusted(parent, parent.manifest.targets, trust, instead="")
            engine = Engine(stored, target)
            kind, objective = _LEARNERS[engine.training.objective], engine.training.objective
            rate = kind.default_rate(engine.training.size) if learning_rate is None else learning_rate
            plan = Plan(_DEFAULT_STEPS[objective] if steps is None else steps, seed, rate, discount)
            _check_request(objective, plan, env, trace)
            environments = [_playable(stack, env, stored.manifest) for _ in range(2 if env else 0)]
            material = [_demonstrations(Path(trace), stored.manifest)] if trace else environments
            origin = _origin(parent, plan, env, environments, trace)
            base = Base.copied(stored, staging)
        checkpoint = _checkpoint(staging.destination, origin)
        run = checkpoint.load(Run(engine.weights, engine.new_optimizer(), engine.weights))
        resumed_at = run.step
        _log.info(f"Resuming at step {run.step:,}" if run.step else "Scoring the policy as it is")
        learner = kind(engine, run, plan, *material)
        drive(learner, checkpoint, _progress_bar())
        tuned_from = origin | _outcome(learner, target)
        report = base.publish(engine, run.best_weights, tuned_from, _warnings(run), *environments[:1])
        checkpoint.remove()
    return Tuned(tuned_from, resumed_at, report)


def _check_request(objective: str, plan: Plan, env: Any, trace: PathLike | None) -> None:
    if objective == "imitation" and trace is None:
        raise InputError("This bundle learns by imitation. Pass --trace FILE, with the actions to fit.")
    if objective != "imitation" and trace is not None:
        raise InputError(
            f"This bundle learns by {objective}, not from --trace. Export with --train imitation."
        )
    if objective != "imitation" and env is None:
        raise InputError(f"This bundle learns by {objective}, which needs an environment. Pass --env ID.")
    if plan.steps < 1 or plan.seed < 0:
        raise InputError("--steps must be at least 1, and --seed at least 0.")
    if not 0 < plan.learning_rate < math.inf:
        raise InputError(f"--learning-rate must be a number above zero, not {plan.learning_rate}.")
    if not 0 <= plan.discount <= 1:
        raise InputError(f"--discount must lie between 0 and 1, not {plan.discount}.")


def _origin(
    bundle: Bundle, plan: Plan, env: Any, envs: list[Environment], trace: PathLike | None
) -> dict[str, Any]:
    material: dict[str, Any]
    if trace is not None:
        material = {"trace": Path(trace).name, "trace_sha256": sha256(Path(trace))}
    else:
        material = {"env": without_folders(envs[0].name), "discount": plan.discount}
        if isinstance(env, str) and (factory := Path(env.rpartition(":")[0])).is_file():
            material["env_sha256"] = sha256(factory)
    return {
        "manifest_sha256": sha256(bundle.folder / MANIFEST_FILE),
        **material,
        "seed": plan.seed,
        "learning_rate": plan.learning_rate,
    }


def _checkpoint(folder: Path, origin: dict[str, Any]) -> Checkpoint:
    """Name the checkpoint for all that shapes a run but its length and engine, so no other picks it up."""
    key = hashlib.sha256(repr(origin).encode()).hexdigest()
    return Checkpoint(folder / f".policyport-finetune-{key[:16]}.npz")


def _playable(stack: ExitStack, env: Any, manifest: Manifest) -> Environment:
    environment = stack.enter_context(opened(env, manifest))
    check_playable(manifest, environment, None)
    return environment


def _demonstrations(path: Path, manifest: Manifest) -> Trace:
    trace, spaces = read_trace(path, manifest.signature), leaves(manifest.action_space)
    for spec in manifest.signature.having(Role.ACTION):
        as_rows(spec, trace.outputs[spec.name], spaces[spec.path])
    return trace


def _progress_bar() -> Callable[[Learner], None]:
    shown = -1

    def show(learner: Learner) -> None:
        nonlocal shown
        run, steps = learner.run, learner.plan.steps
        if shown == (shown := run.step * _UPDATES_SHOWN // steps):
            return
        bar = ("#" * (run.step * _BAR_WIDTH // steps)).ljust(_BAR_WIDTH, "-")
        recent = f"{statistics.fmean(learner.recent):.4g}" if learner.recent else "not known yet"
        _log.info(
            f"[{bar}] step {run.step:,} of {steps:,}: {learner.SCORE} {recent}, best {run.best_score:.4g}"
        )

    return show


def _outcome(learner: Learner, target: str) -> dict[str, Any]:
    run = learner.run
    scores = {"before": run.first_score, "after": run.best_score}
    return {
        "objective": learner.engine.training.objective,
        "target": target,
        "steps": run.step,
        "updates": run.updates,
        "skipped_updates": run.skipped,
        "best_step": run.best_step,
        "score": {
            "kind": learner.SCORE,
            **{when: x if math.isfinite(x) else None for when, x in scores.items()},
        },
        "checked_against": f"the actions of the training program in {target}, with the learned weights",
    }


def _warnings(run: Run) -> list[str]:
    skipped = (
        f"{run.skipped:,} of {run.updates:,} updates were skipped, as their loss or gradient was not finite. "
        "Check the rewards, or lower --learning-rate."
    )
    unchanged = "No weights scored as well as those at the start, so those were kept. Try more --steps."
    return [text for text, applies in ((skipped, run.skipped), (unchanged, run.best_step == 0)) if applies]
