"""The one rule that chooses a policy's normaliser."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.findings import Finding, left_to_user, note
from policyport.contract.settings import NORMALIZER, Settings
from policyport.contract.trace import Arrays
from policyport.environments import EnvironmentSpec
from policyport.steps.base import Step
from policyport.steps.normalizer_files import read_normalizer
from policyport.steps.observations import Normalize
from policyport.steps.wrappers.reading import Wrappers
from policyport.steps.wrappers.table import NORMALIZERS

if TYPE_CHECKING:
    from policyport.robots.fitting import ControllerFile


@dataclass(frozen=True)
class ObservationOptions:
    """What the user says about the observation, with the environment and each file already read."""

    env: EnvironmentSpec | None = None  # as it is beneath `wrappers.preprocessing`
    wrappers: Wrappers = field(default_factory=Wrappers)
    normalizer: Path | Normalize | Literal[False] | None = None
    obs_shape: tuple[int, ...] | None = None
    recorded: Arrays = field(default_factory=dict)  # real steps, if they hold what the policy itself observes
    controller: ControllerFile | None = None  # whose terms are the observation
    trust: bool = False
    facts: Facts = field(default_factory=Facts)

    @property
    def settings(self) -> Settings:
        """Give the facts that came from the user or from evidence, by name."""
        return self.facts.given


@dataclass(frozen=True)
class Evidence:
    """What a checkpoint shows about how its observations were prepared."""

    wrapper: str = ""  # what its framework normalises with
    saved: Normalize | None = None  # statistics inside the checkpoint
    own_file: Path | None = None  # statistics that are shown to be this checkpoint's
    nearby_files: Sequence[Path] = ()  # statistics that may be
    was_normalized: bool | None = None  # None where it does not show
    is_live: bool = False  # so that an environment which comes with it is the user's own statement
    where: str = ""  # for the question: where training would have had one. Without it, nothing is asked.
    unread: str = ""  # likewise, for statistics that the checkpoint holds in no form that is known
    misfit: Callable[[Normalize], str] = lambda _: ""  # says how statistics contradict the checkpoint


def choose_steps(options: ObservationOptions, evidence: Evidence) -> tuple[list[Step], list[Finding]]:
    """Decide on the steps ahead of the network. Returns them, and findings on the decision.

    The user's choice counts first. Statistics that came with the checkpoint count before those of an
    environment, which may have been made anew. If nothing settles it, the normaliser is an open fact.

    Raises:
        InputError: The statistics contradict the checkpoint or the environment.
    """
    steps = [step for step in options.wrappers.preprocessing.values() if step]
    own = [name for name, base in options.wrappers.own_normalizers.items() if evidence.wrapper in (base, "")]
    if own and not options.wrappers.preprocessing.keys() & NORMALIZERS:
        if options.normalizer or (options.normalizer is False and not options.wrappers.are_left):
            raise InputError(
                f"The environment's {own[0]} normalises with the statistics that it holds. Leave out "
                "--normalizer and --no-normalizer, or pass the environment without it."
            )
        return steps, []
    if options.normalizer is False:
        return _with(steps, None), [left_to_user("no-normalizer", "any normalising")]
    deeper = [wrapper.name for wrapper in options.wrappers.left]
    if not options.wrappers.preprocessing.keys() & NORMALIZERS:
        deeper += options.wrappers.built_in
    # A framework's own normaliser may stand above another's.
    if beneath := next((x for x in deeper if x in NORMALIZERS and evidence.wrapper in (x, "")), None):
        if options.normalizer:
            raise InputError(
                f"The environment's {beneath} lies beneath another wrapper, so --normalizer would normalise "
                f"twice. Leave that out, or pass the environment without {beneath}."
            )
        return steps, []
    chosen, findings = _normalizer(options, evidence, steps)
    if chosen and (problem := evidence.misfit(chosen)):
        raise InputError(
            f"The normaliser from {chosen.origin} is not this model's: {problem}. Pass the one that it was "
            "trained with as --normalizer, or --no-normalizer if it had none."
        )
    return _with(steps, chosen), findings


def _normalizer(
    options: ObservationOptions, evidence: Evidence, steps: Sequence[Step]
) -> tuple[Normalize | None, list[Finding]]:
    if given := options.normalizer:
        return _unless_blank(read_normalizer(given, options.trust) if isinstance(given, Path) else given), []
    if evidence.saved:
        return evidence.saved, []
    if path := evidence.own_file:
        if found := read_normalizer(path, options.trust):
            return _unless_blank(found), []
        options.facts.found(NORMALIZER, False, path.name)
        return None, [note("only-rewards-normalized", f"Found {path.name}, which normalises only rewards.")]
    if in_wrappers := next((step for step in steps if isinstance(step, Normalize)), None):
        if not in_wrappers.is_blank:
            return in_wrappers, []
        ask_for_statistics(options, has_seen_nothing(in_wrappers))
    elif evidence.was_normalized is False:
        options.facts.found(NORMALIZER, False, "the model")
        if names := ", ".join(path.name for path in evidence.nearby_files):
            text = f"Did not use {names}: this model shows that it was trained without {evidence.wrapper}."
            return None, [note("normalizer-not-used", text)]
    else:
        _settle_absence(options, evidence)
    return None, []


def _settle_absence(options: ObservationOptions, evidence: Evidence) -> None:
    """No statistics are known to be the policy's. Ask for them, unless something says that it had none."""
    normalizes_only_rewards = evidence.wrapper in options.wrappers.preprocessing
    is_among_wrappers = bool(options.wrappers.normalizers)
    if evidence.nearby_files:
        files = [str(path) for path in evidence.nearby_files]
        where = (
            f"Nothing shows that {' or '.join(files)} is this model's {evidence.wrapper}, and not another "
            "run's. Choose one with --normalizer FILE, or none with --no-normalizer."
        )
        options.facts.settle(NORMALIZER, where, files[0] if len(files) == 1 else None, [*files, False])
    elif evidence.was_normalized and not normalizes_only_rewards:
        where = f"This model was trained under {evidence.wrapper}, but its statistics were not found."
        ask_for_statistics(options, where)
    elif evidence.unread and not is_among_wrappers:
        ask_for_statistics(options, evidence.unread)
    elif evidence.where and (normalizes_only_rewards or (evidence.is_live and options.env)):
        options.facts.found(NORMALIZER, False, "the environment")
    elif evidence.where and not is_among_wrappers:
        where = f"{evidence.where} Pass its statistics with --normalizer FILE, or else --no-normalizer."
        options.facts.settle(NORMALIZER, where, False, [False])


def ask_for_statistics(options: ObservationOptions, why: str) -> None:
    """Ask for the normaliser of a policy that seems to have had one."""
    if NORMALIZER.name in options.settings:  # and it went to another normaliser of the environment
        raise InputError(f"{why} Pass an environment that holds them.")
    ways = (
        "Give them with --normalizer FILE. If observations were not normalised, or you normalise them "
        "yourself, pass --no-normalizer."
    )
    options.facts.settle(NORMALIZER, f"{why} {ways}", possible=[False])


def has_seen_nothing(normalizer: Normalize) -> str:
    return f"The normaliser from {normalizer.origin} has seen no observation, so it has no statistics."


def _unless_blank(found: Normalize | None) -> Normalize | None:
    if found and found.is_blank:
        raise InputError(
            f"{has_seen_nothing(found)} Pass those of training with --normalizer FILE, or --no-normalizer."
        )
    return found


def _with(steps: Sequence[Step], chosen: Normalize | None) -> list[Step]:
    """Put `chosen` in the place of the normaliser among `steps`, or else first."""
    place = next((index for index, step in enumerate(steps) if isinstance(step, Normalize)), 0)
    others = [step for step in steps if not isinstance(step, Normalize)]
    return others if chosen is None else [*others[:place], chosen, *others[place:]]
