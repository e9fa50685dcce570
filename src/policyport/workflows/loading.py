"""Loading a policy until each of its facts is known: from its files, from the user or from a recording."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from policyport.capture.assemble import Captured, assemble
from policyport.capture.outline import Outline, outline
from policyport.capture.ties import in_stable_order, settle_ties
from policyport.contract.errors import InputError, MissingFacts
from policyport.contract.facts import Facts
from policyport.contract.settings import NORMALIZER
from policyport.files.arrays import Recording
from policyport.files.reading import as_path
from policyport.sources import registry
from policyport.sources.base import LoadedGraph, Options
from policyport.steps.normalizer_choice import has_seen_nothing
from policyport.steps.normalizer_files import read_normalizer
from policyport.steps.observations import Normalize
from policyport.steps.wrappers.stepping import LEAVE
from policyport.steps.wrappers.table import NORMALIZERS
from policyport.verification.evidence import takes_recorded_actions

_log = logging.getLogger(__name__)


def capture(thing: Any, options: Options, recording: Recording | None, tolerance: float) -> Captured:
    """Load the live object or checkpoint `thing`, settle its facts, and trace it.

    Raises:
        MissingFacts: Some stay open. Nothing has been traced yet.
        InputError: The policy cannot be read, or contradicts the options.
    """

    def agrees(assumed: Facts) -> bool:
        try:
            read = _read(thing, replace(options, facts=assumed))
            assert recording and isinstance(read, Outline)  # a graph that is whole has no facts
            manifest = read.as_recorded()
            steps = recording.steps(manifest.signature)
        except InputError:
            return False
        return takes_recorded_actions(manifest, read.reference, steps, tolerance)

    _log.info("Loading the policy")
    options.facts.keep_open()
    while True:
        facts, stopped_by = options.facts, None
        try:
            if captured := _capture_if_settled(thing, options):
                return captured
        except InputError as error:
            if not facts.open:
                raise _with_hint(error, options) from error.__cause__
            stopped_by = None if isinstance(error, MissingFacts) else error
        if recording:
            _log.info(f"Trying the possible values of {', '.join(facts.open)} on the recording")
        if not (recording and facts.try_against(recording.path.name, agrees)):
            raise facts.question(stopped_by) from stopped_by
        options = replace(options, facts=facts.assuming({}))


def _capture_if_settled(thing: Any, options: Options) -> Captured | None:
    read = _read(thing, options)
    if isinstance(read, LoadedGraph):
        if unknown := ", ".join(x for x in options.wrappers.built_in if x not in read.manifest.wrappers):
            raise InputError(
                f"This file is whole as it is. To build {unknown} in, export the original. {LEAVE}"
            )
        return Captured(read.graph, read.manifest, read.original, read.fixed_batch)
    if settle_ties(read.policy, options.facts):
        read = replace(read, policy=in_stable_order(read.policy))
    if options.facts.open:
        return None
    _log.info("Tracing the policy")
    return assemble(read)


def _with_hint(error: InputError, options: Options) -> InputError:
    if not (options.controller and options.controller.gave_width):
        return error
    controller = options.controller.controller
    fix = options.controller.if_too_narrow or "Check that its settings belong to this network."
    return InputError(
        f"{error}\nThe network does not say what it takes, and the controller's terms add up to "
        f"{controller.width}: {controller.list_widths()}. {fix}"
    )


def _read(thing: Any, options: Options) -> Outline | LoadedGraph:
    chosen = NORMALIZER.read(options.settings)
    options = _with_normalizer_among_wrappers(replace(options, normalizer=chosen and as_path(chosen)))
    loaded = registry.load(thing, options)
    if isinstance(loaded, LoadedGraph):
        return loaded
    if blank := next((step for step in options.wrappers.normalizers if step.is_blank), None):
        raise InputError(f"{has_seen_nothing(blank)} Pass those of training with --normalizer FILE.")
    for step in (*options.wrappers.steps, *loaded.preprocessing.steps):
        if isinstance(step, Normalize):
            options.facts.found(NORMALIZER, "built in", step.origin)
    return outline(loaded, options)


def _with_normalizer_among_wrappers(options: Options) -> Options:
    """Let --normalizer stand for the outermost normaliser, where that lies beneath other wrappers."""
    chosen, wrappers = options.normalizer, options.wrappers
    if not wrappers.normalizers or wrappers.preprocessing.keys() & NORMALIZERS:
        return options
    if chosen is False:
        return replace(options, wrappers=wrappers.with_last_normalizer(None))
    # A VecNormalize's pickle belongs above the wrappers of a single environment.
    if isinstance(chosen, Path) and (
        chosen.suffix != ".pkl" or "NormalizeObservation" not in wrappers.built_in
    ):
        statistics = read_normalizer(chosen, options.trust)
        return replace(options, normalizer=None, wrappers=wrappers.with_last_normalizer(statistics))
    return options
