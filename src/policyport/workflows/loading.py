"""Loading a policy until each of its facts is known: from its files, from the user or from a recording."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from policyport.capture.assemble import Captured, assemble
from policyport.capture.outline import Outline, outline
from policyport.capture.ties import in_stable_order, settle_ties
from policyport.contract.errors import InputError, MissingFacts
from policyport.contract.facts import Facts
from policyport.contract.settings import NORMALIZER
from policyport.files.arrays import read_trace
from policyport.files.reading import as_path
from policyport.robots.formats.reading import read_controller
from policyport.sources import registry
from policyport.sources.base import LoadedGraph, Options
from policyport.steps.observations import Normalize
from policyport.verification.evidence import takes_recorded_actions
from policyport.workflows.wrapping import with_chosen_normalizer

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loader:
    """Reads one policy, as often as evidence needs to try other facts."""

    thing: Any  # a live object, or the path of a checkpoint
    options: Options
    own: Mapping[str, Any]  # the keywords that only some sources take
    controller: Path | None
    recording: Path | None
    tolerance: float

    def capture(self, facts: Facts) -> Captured:
        """Load the policy, settle its facts, and trace it.

        Raises:
            MissingFacts: Some stay open. Nothing has been traced yet.
            InputError: The policy cannot be read, or contradicts the options.
        """
        _log.info("Loading the policy")
        while True:
            stopped_by = None
            try:
                read = self._read(facts)
                if isinstance(read, LoadedGraph):
                    return Captured(read.graph, read.manifest, read.original, read.fixed_batch)
                if settle_ties(read.policy, facts):
                    read = replace(read, policy=in_stable_order(read.policy))
                if not facts.open:
                    _log.info("Tracing the policy")
                    return assemble(read)
            except InputError as error:
                if not facts.open:
                    raise
                stopped_by = None if isinstance(error, MissingFacts) else error
            if not self._learn_from_recording(facts):
                raise facts.question(stopped_by) from stopped_by
            facts = facts.assuming({})

    def _learn_from_recording(self, facts: Facts) -> bool:
        if (recording := self.recording) is None:
            return False

        def agrees(assumed: Facts) -> bool:
            try:
                read = self._read(assumed)
                assert isinstance(read, Outline)  # a graph that is whole has no facts
                manifest = read.as_recorded()
                steps = read_trace(recording, manifest.signature)
            except InputError:
                return False
            return takes_recorded_actions(manifest, read.reference, steps, self.tolerance)

        _log.info(f"Trying the possible values of {', '.join(facts.open)} on the recording")
        return facts.try_against(recording.name, agrees)

    def _read(self, facts: Facts) -> Outline | LoadedGraph:
        chosen = NORMALIZER.read(facts.given)
        robot = read_controller(self.controller, facts) if self.controller else None
        options = replace(self.options, facts=facts, normalizer=chosen and as_path(chosen), controller=robot)
        options = with_chosen_normalizer(options)
        try:
            loaded = registry.load(self.thing, options, self.own)
        except InputError as error:
            # A network that does not say what it takes was tried on the controller's terms.
            if robot and (width := robot.controller.width) and f"{width}" in str(error) and not facts.open:
                terms = f"The controller's terms add up to {width}: {robot.controller.list_widths()}."
                raise InputError(
                    f"{error}\n{terms} Check that its settings belong to this network."
                ) from error
            raise
        if isinstance(loaded, LoadedGraph):
            if options.wrappers and options.wrappers.built_in:
                raise InputError(
                    "This file is whole as it is. To build wrappers in, export the original policy."
                )
            return loaded
        deeper = options.wrappers.normalizers.values() if options.wrappers else ()
        for step in (*deeper, *loaded.preprocessing.steps):
            if isinstance(step, Normalize):
                facts.found(NORMALIZER, "built in", step.origin)
        return outline(loaded, options)
