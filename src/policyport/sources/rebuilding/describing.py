"""From an Actor to the description that `assemble` takes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from policyport.contract.errors import InputError
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.reference import ReferenceInput, Witness
from policyport.contract.settings import CLIP_OBSERVATIONS
from policyport.frontends.pytorch.beta_draws import BETA_DRAWS
from policyport.frontends.pytorch.copies import check_finite
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.base import LoadedPolicy, versions
from policyport.sources.rebuilding.actor import Actor, as_floats, zero_row
from policyport.sources.rebuilding.exported import held_against_exported
from policyport.sources.rebuilding.normalizers import as_step, read_statistics
from policyport.sources.rebuilding.run import Run
from policyport.sources.rebuilding.saved import Saved
from policyport.sources.rebuilding.tensors import SavedTensors
from policyport.steps.normalizer_choice import Evidence, ask_for_statistics, has_seen_nothing
from policyport.steps.observations import ClipObservation, Normalize
from policyport.steps.preprocessing import Preprocessing, plan_preprocessing


def describe_rebuilt(
    run: Run, read: Callable[[Run], Saved], rebuild: Callable[[Run, Saved], Actor]
) -> LoadedPolicy:
    saved = read(run)
    actor = _evaluating(rebuild(run, saved))
    saved.refuse_leftovers()
    check_finite(actor.layers)
    space, options = actor.observation_space, run.options
    own = as_step(saved.statistics, space, run.checkpoint.name) if saved.statistics else None
    with run.checking_sizes(space):
        actor.actions.apply(actor.act(ReferenceInput(zero_row(space))).action)
    actor, recordings = held_against_exported(
        actor, own, run, lambda other: _evaluating(rebuild(other, saved))
    )
    if isinstance(given := options.normalizer, Normalize):
        options = replace(options, normalizer=as_step(given.statistics[()], space, given.origin))
    evidence = Evidence("a normaliser", saved=own)

    def reference(query: ReferenceInput) -> StepOutput:
        output = actor.act(query)
        return replace(output, action=actor.actions.apply(output.action))

    planned = _with_clip(actor, run, plan_preprocessing(options, space, evidence=evidence))
    policy = described(actor, run, planned, reference, own)
    provenance = replace(policy.provenance, file=run.checkpoint.name)
    return replace(policy, provenance=provenance, witness=Witness.READING, recordings=recordings)


def _evaluating(actor: Actor) -> Actor:
    actor.layers.eval()
    return actor


def describe_live(actor: Actor, run: Run) -> LoadedPolicy:
    """Describe a framework's own modules, whose normaliser is traced with them."""
    assert actor.live is not None
    live, subject, space = actor.live, f"this {run.checkpoint}", actor.observation_space
    found = (read_statistics(SavedTensors.of(module, subject)) for module in live.normalizers)
    own = next((as_step(statistics, space, subject) for statistics in found if statistics), None)
    if own and own.is_blank and not run.options.normalizer:
        if run.options.normalizer is None:
            ask_for_statistics(run.options, f"{has_seen_nothing(own)} Were they loaded into it?")
    elif own and run.options.normalizer is not None:
        raise InputError(
            f"Observations are normalised within {subject}. Leave out --normalizer and --no-normalizer, or "
            "give it the statistics that it should use."
        )
    check_finite(actor.layers)

    def reference(query: ReferenceInput) -> StepOutput:
        """The action is the framework's. Only what its call does not return comes from the step."""
        ours, theirs = query.state or (None, None)
        output = actor.act(replace(query, state=ours))
        assert live.inference is not None
        with torch.no_grad():
            action, theirs = live.inference(as_floats(query.observation), theirs, query.sample)
        return replace(output, action=action, next_state=(output.next_state, theirs))

    planned = plan_preprocessing(
        run.options, space, evidence=Evidence(is_live=True, where=actor.normalized_by)
    )
    return described(actor, run, _with_clip(actor, run, planned), reference, own)


def _with_clip(actor: Actor, run: Run, preprocessing: Preprocessing) -> Preprocessing:
    if math.isfinite(limit := run.known(CLIP_OBSERVATIONS, actor.observation_clip) or math.inf):
        steps = list(preprocessing.steps)
        place = next((index for index, x in enumerate(steps) if isinstance(x, Normalize)), len(steps))
        steps.insert(place, ClipObservation(limit))
        return replace(preprocessing, steps=steps)
    return preprocessing


def described(
    actor: Actor,
    run: Run,
    preprocessing: Preprocessing,
    reference: Callable[[ReferenceInput], StepOutput],
    normalizer: Normalize | None = None,
) -> LoadedPolicy:
    def step(layers: Any, inputs: StepInput) -> StepOutput:
        output = actor.step(layers, inputs)
        return output if run.wants("log_prob") else replace(output, log_prob=None)

    is_raw = all(isinstance(x, (Normalize, ClipObservation)) for x in preprocessing.steps)
    return LoadedPolicy(
        Provenance(run.framework, actor.algorithm, versions=versions("torch")),
        preprocessing,
        TorchNetwork(actor.layers, step, BETA_DRAWS if run.options.request.sample else ()),
        reference,
        actor.actions.space,
        actor.actions.steps,
        stages=[Stage("network", _outline(actor.layers) or actor.algorithm)],
        initial_state=actor.initial_state,
        action_mask=actor.action_mask,
        statistics=dict(normalizer.statistics.items()) if normalizer and is_raw else {},
        findings=run.findings,
    )


def _outline(layers: torch.nn.Module) -> str:
    """Name the kinds of layer, which shows the activation that was taken."""
    kinds = (type(x) for x in layers.modules() if not list(x.children()))
    stock = (x.__name__ for x in kinds if x.__module__.startswith("torch.nn.") and x is not torch.nn.Identity)
    return ", ".join(name for name in dict.fromkeys(stock) if not name.startswith(("Module", "Sequential")))
