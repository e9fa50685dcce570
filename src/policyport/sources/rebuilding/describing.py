"""From an Actor to the description that `assemble` takes."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from policyport.contract.errors import InputError
from policyport.contract.manifest import Provenance, Stage
from policyport.contract.reference import ReferenceInput, Witness
from policyport.contract.settings import CLIP_OBSERVATIONS
from policyport.contract.spaces import Box
from policyport.frontends.pytorch.beta_draws import BETA_DRAWS
from policyport.frontends.pytorch.copies import check_finite
from policyport.frontends.pytorch.network import TorchNetwork
from policyport.frontends.step import StepInput, StepOutput
from policyport.sources.base import LoadedPolicy, Options, versions
from policyport.sources.rebuilding.actor import Actor, as_floats, zero_row
from policyport.sources.rebuilding.environment import before_normalizer, unscaled_action
from policyport.sources.rebuilding.exported import compare_with_exported
from policyport.sources.rebuilding.normalizers import as_step, read_statistics
from policyport.sources.rebuilding.run import Run, run_folder
from policyport.sources.rebuilding.saved import SavedPolicy
from policyport.sources.rebuilding.tensors import SavedTensors
from policyport.steps.base import inner_space
from policyport.steps.normalizer_choice import Evidence, ask_for_statistics, has_seen_nothing
from policyport.steps.observations import ClipObservation, Normalize, ScaleBytes
from policyport.steps.preprocessing import Preprocessing, plan_preprocessing


def describe_rebuilt(
    run: Run, saved: SavedPolicy, rebuild: Callable[[Run, SavedPolicy], Actor]
) -> LoadedPolicy:
    def build(run: Run) -> Actor:
        actor = rebuild(run, saved)
        actor.layers.eval()
        return actor

    actor = build(run)
    saved.refuse_leftovers()
    check_finite(actor.layers)
    space, options = actor.observation_space, run.options
    own = as_step(saved.statistics, space, run.checkpoint.name) if saved.statistics else None
    with run.checking_sizes(space):
        actor.actions.apply(actor.act(ReferenceInput(zero_row(space))).action)
    actor, recordings = compare_with_exported(actor, own, run, build)
    if isinstance(given := options.normalizer, Normalize):
        options = replace(options, normalizer=as_step(given.statistics[()], space, given.origin))

    def reference(query: ReferenceInput) -> StepOutput:
        output = actor.act(query)
        return replace(output, action=actor.actions.apply(output.action))

    planned = _preprocessing(actor, run, options, Evidence("a normaliser", saved=own))
    if isinstance(actor.actions.space, Box):
        run.findings.extend(unscaled_action(run_folder(run.checkpoint), options))
    policy = described(actor, run, planned, reference, own)
    provenance = replace(policy.provenance, file=run.checkpoint.name)
    return replace(policy, provenance=provenance, witness=Witness.READING, recordings=recordings)


def describe_live(actor: Actor, run: Run, saved: SavedPolicy | None) -> LoadedPolicy:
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
        """Take the action from the framework's call, and only what that does not return from the step."""
        ours, theirs = query.state or (None, None)
        output = actor.act(replace(query, state=ours))
        assert live.inference is not None
        with torch.no_grad():
            action, theirs = live.inference(as_floats(query.observation), theirs, query.sample)
        return replace(output, action=action, next_state=(output.next_state, theirs))

    evidence = Evidence(is_live=True, where="" if saved else actor.normalized_by)
    if saved and saved.statistics and saved.holds_normalizer_outside and not own:  # it has no place for them
        own = as_step(saved.statistics, space, Path(saved.tensors.origin).name)
        evidence = replace(evidence, saved=own)
    planned = _preprocessing(actor, run, run.options, evidence)
    return described(actor, run, planned, reference, own)


def _preprocessing(actor: Actor, run: Run, options: Options, evidence: Evidence) -> Preprocessing:
    """Plan the steps ahead of the network. Observations are clipped, then scaled, and then normalised."""
    planned = plan_preprocessing(options, actor.observation_space, evidence=evidence)
    unnormalized = list(itertools.takewhile(lambda step: not isinstance(step, Normalize), planned.steps))
    seen = inner_space(unnormalized, planned.space)
    if math.isfinite(limit := run.known(CLIP_OBSERVATIONS, actor.observation_clip) or math.inf):
        planned = before_normalizer(planned, ClipObservation(limit))
    if actor.scales_bytes and isinstance(seen, Box) and seen.dtype == "uint8":
        planned = before_normalizer(planned, ScaleBytes())
    return planned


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
        stages=[Stage("network", _layer_kinds(actor.layers) or actor.algorithm)],
        initial_state=actor.initial_state,
        action_mask=actor.action_mask,
        statistics=dict(normalizer.usual_observations.items()) if normalizer and is_raw else {},
        findings=run.findings,
    )


def _layer_kinds(layers: torch.nn.Module) -> str:
    """Name the kinds of layer, which shows the activation that was taken."""
    kinds = (type(x) for x in layers.modules() if not list(x.children()))
    stock = (x.__name__ for x in kinds if x.__module__.startswith("torch.nn.") and x is not torch.nn.Identity)
    return ", ".join(name for name in dict.fromkeys(stock) if not name.startswith(("Module", "Sequential")))
