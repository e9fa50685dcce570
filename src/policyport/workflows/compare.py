"""Comparing two versions of a policy, before the new one is rolled out."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from policyport.bundle.reading import Bundle, open_bundle
from policyport.contract.errors import InputError
from policyport.contract.precision import DEFAULT_MAX_LOSS
from policyport.contract.signature import Role
from policyport.contract.targets import ONNX
from policyport.contract.trace import Trace
from policyport.field.differences import Difference, differences
from policyport.field.findings import element_labels
from policyport.field.log import ACTION, Log, read_log
from policyport.field.player import Player
from policyport.files.columns import ColumnMap, Columns
from policyport.files.reading import PathLike, as_path
from policyport.files.tables import read_table
from policyport.frontends.patches import quiet
from policyport.runtime.policy import require_policy
from policyport.targets.onnx import read_graph
from policyport.verification.closed_loop import ClosedLoop
from policyport.verification.real_steps import played_steps
from policyport.verification.returns import NoGain, ReturnTrial
from policyport.workflows.checking import CheckOptions, open_target, stored_report
from policyport.workflows.environments import opened
from policyport.workflows.trust import require_trusted

_log = logging.getLogger(__name__)
_CHUNK = 256  # steps
_WORST_FIRST = ("worse", "undecided", "no worse", "better", "same")


@dataclass(frozen=True)
class ActionDifference:
    """How far one number of the action differs, in its own units."""

    element: str
    mean: float  # of a discrete one, the share of steps in which it differs
    largest: float


@dataclass(frozen=True)
class ReturnDifference:
    old: float  # mean returns
    new: float
    low: float  # the interval of the new one less the old, on the same seeds
    high: float
    limit: float  # the loss that still counts as no worse
    episodes: int


@dataclass(frozen=True)
class Comparison:
    verdict: str  # same, no worse, better, worse, incompatible or undecided
    reason: str
    changes: list[Difference]
    target: str
    actions: list[ActionDifference] = field(default_factory=list)
    returns: ReturnDifference | None = None

    @property
    def passed(self) -> bool:
        return self.verdict in ("same", "no worse", "better")

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"passed": self.passed}


def compare(
    old: PathLike,
    new: PathLike,
    *,
    env: Any = None,
    trace: PathLike | None = None,
    columns: ColumnMap | None = None,
    target: str | None = None,
    max_loss: float = DEFAULT_MAX_LOSS,
    target_return: float | None = None,
    trust: bool = False,
) -> Comparison:
    """Say what changed from one bundle to another, and whether the new one may replace the old.

    Args:
        old: The bundle that runs now.
        new: The one that is to replace it.
        env: A Gymnasium id, a factory, an environment or a MuJoCo scene, in which to compare the returns.
        trace: A trace or a log, on whose readings to compare the actions.
        columns: For a tensor that `trace` names otherwise: its columns, or a pattern such as "q_{}".
        target: Which file of each acts. By default the ONNX file and each in lower precision, of which
            the worst counts.
        max_loss: The share of the old policy's gain over a random one that still counts as no worse.
        trust: Compile and run the bundles' C even if this machine did not write it.

    Returns:
        The verdict, with the changes and differences behind it.

    Raises:
        InputError: A bundle, the trace or the environment cannot be used.
    """
    if not (isinstance(max_loss, Real) and 0 < max_loss < 1):
        raise InputError(f"--max-loss must be a share between 0 and 1, such as 0.03, not {max_loss!r}.")
    with quiet(), ExitStack() as closing, np.errstate(all="ignore"):
        before, after = bundles = [closing.enter_context(open_bundle(path)) for path in (old, new)]
        for bundle in bundles:
            require_policy(bundle.manifest)
            bundle.check()
            bundle.require_target(target or ONNX.name)
        graphs = read_graph(before.folder / ONNX.path), read_graph(after.folder / ONNX.path)
        changes = differences(before.manifest, after.manifest, graphs)
        if breaking := ", ".join(change.name for change in changes if change.breaks_callers):
            reason = f"The program around it must change: {breaking}."
            return Comparison("incompatible", reason, changes, target or ONNX.name)
        loops = _loops(bundles, env, target_return, closing)
        logs = (
            [read_log(Columns(read_table(as_path(trace)), before.manifest, columns or {}))] if trace else []
        )
        results = []
        for name in (
            [target]
            if target
            else dict.fromkeys([ONNX.name, *after.manifest.reduced, *before.manifest.reduced])
        ):
            found = Comparison("undecided", "", changes, name)
            results.append(_judged(found, bundles, _players(bundles, name, trust), logs, loops, max_loss))
        return min(results, key=lambda result: _WORST_FIRST.index(result.verdict))


def _loops(
    bundles: Sequence[Bundle], env: Any, target_return: float | None, closing: ExitStack
) -> list[ClosedLoop]:
    """Give each policy the environment as it takes it. In a scene, both follow the commands of both."""
    checks = [
        CheckOptions(closing.enter_context(opened(env, x.manifest)), target_return=target_return)
        for x in bundles
    ]
    loops = [
        loop for x, check in zip(bundles, checks, strict=True) if (loop := check.closed_loop(x.manifest))
    ]
    commands = list(dict.fromkeys(command for loop in loops for command in loop.other_commands))
    return [replace(loop, commands=commands) for loop in loops]


def _players(bundles: Sequence[Bundle], target: str, trust: bool) -> list[Player]:
    """Open each bundle's target, or its ONNX file where it lacks that."""
    extras, players = bundles[0].manifest.signature.having(Role.EXTRA), []
    for bundle in bundles:
        name = target if target in bundle.manifest.targets else ONNX.name
        require_trusted(bundle, [name], trust)
        players.append(Player(bundle.manifest, open_target(name, bundle.folder, bundle.manifest), extras))
    return players


def _judged(
    found: Comparison,
    bundles: Sequence[Bundle],
    players: Sequence[Player],
    logs: Sequence[Log],
    loops: Sequence[ClosedLoop],
    max_loss: float,
) -> Comparison:
    _log.info(f"Comparing the actions in {found.target}")
    real = [*logs, *(_as_log(played_steps(loop, players[0].runner), bundles[0]) for loop in loops[:1])]
    stored = [_as_log(steps, x) for x in bundles for steps in (x.trace(), x.trace().drawn) if steps]
    gaps = [_gaps(players, log) for log in (*real, *stored)]
    shown = np.concatenate([x for x, _ in gaps[: len(real) or None]])[:, : stored[0].values[ACTION].shape[1]]
    found = replace(found, actions=_by_element(players[0], shown))
    is_alike = max(error for _, error in gaps) <= min(stored_report(x).tolerance for x in bundles)
    # Other gains move the robot otherwise, and other limits may show only in steps that were not tried.
    if is_alike and not any(change.part in ("gains", "controller") for change in found.changes):
        return replace(found, verdict="same", reason="The two take the same actions.")
    if loops:
        return _by_return(found, players, loops, max_loss)
    cause = "The controllers' settings" if is_alike else f"The outputs of {found.target}"
    return replace(found, reason=f"{cause} differ. Pass --env, to learn whether that is for the worse.")


def _as_log(trace: Trace, bundle: Bundle) -> Log:
    values = {name: x.reshape(len(trace), -1) for name, x in trace.inputs.items()}
    actions = [
        trace.outputs[x.name].reshape(len(trace), -1) for x in bundle.manifest.signature.having(Role.ACTION)
    ]
    return Log(
        values | {ACTION: np.hstack(actions, dtype=np.float32)},
        {},
        trace.episode_start,
        np.zeros(len(trace), bool),
    )


def _gaps(players: Sequence[Player], log: Log) -> tuple[np.ndarray, float]:
    """Give how far the two policies' actions lie apart, and the most of that as a share of their scale."""
    states, gaps, worst = [player.fresh() for player in players], [], 0.0
    size = min(_CHUNK, players[0].rows_at_once)
    for start in range(0, len(log), size):
        played = [
            player.play_alone(log.part(start, start + size), state)
            for player, state in zip(players, states, strict=True)
        ]
        (old, new), states = (actions[:, 0] for actions, _ in played), [state for _, state in played]
        apart = np.where(np.isnan(old) & np.isnan(new), 0, np.nan_to_num(np.abs(new - old), nan=np.inf))
        gaps.append(np.where(players[0].is_discrete, apart > 0, apart))
        worst = max(worst, float((gaps[-1] / players[0].scale_of(old)).max()))
    return np.concatenate(gaps), worst


def _by_element(player: Player, gaps: np.ndarray) -> list[ActionDifference]:
    labels, gaps = (
        element_labels(player.manifest, ACTION, range(gaps.shape[1])),
        gaps.astype(float).clip(max=1e38),
    )
    return [
        ActionDifference(label, float(x.mean()), float(x.max()))
        for label, x in zip(labels, gaps.T, strict=True)
    ]


def _verdict(change: ReturnDifference) -> str:
    if change.low > 0:
        return "better"
    if change.low >= -change.limit:
        return "no worse"
    return "worse" if change.high < -change.limit else "undecided"


def _by_return(
    found: Comparison, players: Sequence[Player], loops: Sequence[ClosedLoop], limit: float
) -> Comparison:
    """Measure in the old policy's gain over a random one, or in the new one's if the old has none."""
    for unit, other in ((0, 1), (1, 0)):
        with suppress(NoGain):
            trial = ReturnTrial(loops[unit], players[unit].runner)
            loss, means = trial.judge(
                ("the old policy", "the new policy")[other], players[other].runner, limit, loops[other]
            )
            gain, pair = trial.gain(loss.episodes), [means["float32"], means["export"]]
            low, high = (loss.low * gain, loss.high * gain) if unit else (-loss.high * gain, -loss.low * gain)
            returns = ReturnDifference(pair[unit], pair[other], low, high, limit * gain, loss.episodes)
            reason = (
                f"The mean return goes from {returns.old:.5g} to {returns.new:.5g}. Over {loss.episodes:,} "
                f"pairs of episodes the change lies between {low:+.3g} and {high:+.3g}, and "
                f"{-returns.limit:+.3g} is no worse."
            )
            return replace(found, verdict=_verdict(returns), reason=reason, returns=returns)
    return replace(found, reason=f"Neither plays {loops[0].env.name} better than a random policy.")
