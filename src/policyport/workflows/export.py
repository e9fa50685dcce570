"""From a trained policy to a verified bundle."""

import logging
import operator
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from policyport.bundle.reading import is_bundle
from policyport.bundle.staging import staged
from policyport.capture.assemble import Captured
from policyport.capture.heads import HEADS
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.facts import Facts
from policyport.contract.findings import Finding
from policyport.contract.reference import DEFAULT_TOLERANCE
from policyport.contract.signature import STANDARD_EXTRAS
from policyport.contract.targets import target_names
from policyport.contract.trace import Trace
from policyport.contract.training import ACT, SETTINGS, STEP
from policyport.files.reading import PathLike, as_path
from policyport.frontends.patches import own_randomness, quiet
from policyport.graph.tidy import first_outputs
from policyport.sources import registry
from policyport.sources.base import Options, Request, flags
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.verification.report import Report
from policyport.verification.verifier import Verifier, often_ties, takes_one_action
from policyport.workflows.checking import DEFAULT_EPISODES, CheckOptions, is_scene, opened
from policyport.workflows.extend import draft_from_bundle
from policyport.workflows.loading import Loader
from policyport.workflows.precision import PrecisionOptions, taking_precision
from policyport.workflows.publish import Draft, publish
from policyport.workflows.scores import compare_scores
from policyport.workflows.training import record_gradients, start_training
from policyport.workflows.wrapping import NO_WRAPPERS_KNOWN, wants_all, with_all_wrappers

_log = logging.getLogger(__name__)


def export(
    source: Any,
    out: PathLike,
    *,
    to: Sequence[str] = ("onnx",),
    env: Any = None,
    weights: PathLike | None = None,
    normalizer: PathLike | Literal[False] | None = None,
    obs_shape: Sequence[int] | None = None,
    example: Any = None,
    example_state: Any = None,
    head: str | None = None,
    sample: bool = False,
    outputs: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    task: str | None = None,
    context: int | None = None,
    return_scale: float | None = None,
    train: str | None = None,
    opset: int | None = None,
    batch: int | None = None,
    prefix: str | None = None,
    config: PathLike | None = None,
    controller: PathLike | None = None,
    wrappers: str | None = None,
    settings: Mapping[str, Any] | None = None,
    trace: PathLike | None = None,
    tolerance: float | None = None,
    episodes: int = DEFAULT_EPISODES,
    target_return: float | None = None,
    trust: bool = False,
    precision: str | None = None,
    max_loss: float | None = None,
    max_error: float | None = None,
) -> Report:
    """Export a whole policy, and prove that each file acts like it.

    Args:
        source: A live policy or model, the path of a checkpoint or a bundle, or "file.py:name".
        out: The bundle's folder. An earlier bundle there is replaced only by one that passed.
        to: The targets to write. ONNX is always one of them.
        env: A Gymnasium id, a factory or an environment, which tells the spaces and wrappers, and is played.
        normalizer: A file of statistics, or False to build none in.
        controller: A robot's deployment settings, to build in. `env` may then be a MuJoCo scene.
        wrappers: "all" builds in every wrapper of the environment, or refuses.
        example: One observation, without a batch axis.
        example_state: The state that a module's forward pass takes as an episode starts.
        settings: Facts that the files lack, by name, as `--set` gives them.
        trace: A recording of the real policy, as from `record`, which every file must match too.
        precision: "float16" or "int8", for the targets that take it. They are then accepted by their return
            in `env`, within `max_loss`, or else by their actions on `trace`, within `max_error`.

    Every other keyword is the option of that name in `policyport export --help`. With a bundle as the
    source, `opset`, `batch`, `prefix` and `tolerance` default to its own.

    Returns:
        The report of the checks, with any notes and warnings.

    Raises:
        MissingFacts: The action depends on facts that the files do not give. It names them all.
        InputError: The source or an option is wrong. `out` stays as it was.
        VerificationError: A file acts differently from the original. `out` stays as it was.
    """
    names = target_names(["onnx", *target_names(to)])
    chosen: dict[str, Any] = {"opset": opset, "batch": batch, "prefix": prefix}
    chosen = {name: value for name, value in chosen.items() if value is not None}
    target_options, renamed = TargetOptions(**chosen), _dict("rename", rename, '{"obs": "s_t"}')
    request = Request(_outputs(outputs), sample, _head(head), renamed, _objective(train))
    facts = _given_facts(settings, normalizer=normalizer, context=context, return_scale=return_scale)
    recording = as_path(trace) if trace else None
    reduction = PrecisionOptions.of(precision, max_loss, max_error, env is not None, bool(trace))
    from_bundle = is_bundle(source)
    if reduction and not from_bundle:
        taking_precision(names)
    particular = {  # to some sources
        "weights": None if weights is None else as_path(weights),
        "config": None if config is None else as_path(config),
        "example": example,
        "example_state": example_state,
        "task": task,
    }
    own = {name: value for name, value in particular.items() if value is not None}
    _refuse_with_controller(controller, request, wrappers)
    with quiet(), own_randomness(), ExitStack() as stack:
        # A scene needs the controller, the environment of a controller tells nothing about its network,
        # and a bundle says which wrappers it has built in.
        is_later = bool(controller) or is_scene(env) or from_bundle
        environment = None if is_later else stack.enter_context(opened(env))
        staging = stack.enter_context(staged(out))
        real_inputs = None if controller else recording
        options = Options(environment, None, _shape(obs_shape), trust, real_inputs, facts, request=request)
        limit = DEFAULT_TOLERANCE if tolerance is None else tolerance
        checks = CheckOptions(environment, limit, episodes, target_return, recording)
        if from_bundle:
            problem = "cannot change a bundle. Export again from the original policy."
            others = {"controller": controller, "wrappers": wants_all(wrappers)}
            options.refuse(problem, ["env", "trace"], also=[*own, *filter(others.get, others)])
            draft = draft_from_bundle(source, staging.folder, names, chosen, reduces=bool(reduction))
            if tolerance is None and draft.earlier:
                checks = replace(checks, tolerance=draft.earlier.tolerance)
        else:
            thing = registry.locate(source)
            if wants_all(wrappers):
                options, played = with_all_wrappers(thing, options, stack)
                checks = replace(checks, env=played)
            robot = as_path(controller) if controller else None
            captured = Loader(thing, options, own, robot, recording, limit).capture(facts)
            unseen = [NO_WRAPPERS_KNOWN] if wants_all(wrappers) and options.wrappers is None else []
            captured = _labelled(captured, own.get("weights", source), unseen)
            draft = _draft(captured, request.train, staging.folder, names, target_options)
        if is_later:
            checks = replace(checks, env=stack.enter_context(opened(env, draft.policy.manifest)))
        report = publish(draft, staging, checks, reduction)
    for text in report.warnings:
        warnings.warn(text, stacklevel=2)
    return report


def _given_facts(settings: Mapping[str, Any] | None, **keywords: Any) -> Facts:
    """Join `settings` with the facts that also have `keywords` of their own."""
    given = _dict("settings", settings, '{"action": "mean"}')
    for name, value in keywords.items():
        if value is not None and given.setdefault(name, value) is not value:
            raise InputError(f"{flags([name])} and --set {name} both give that fact. Leave one out.")
    return Facts(given)


def _refuse_with_controller(controller: PathLike | None, request: Request, wrappers: str | None) -> None:
    if controller and wants_all(wrappers):
        raise InputError("--controller and --wrappers all both say what the policy observes. Leave one out.")
    if controller and request.train:
        raise InputError("--train needs a policy with no state, and a controller has some. Leave one out.")


def _labelled(captured: Captured, source: Any, findings: Sequence[Finding]) -> Captured:
    """Add to the manifest what no source knows: the name of the file that the user gave, and `findings`."""
    manifest = captured.manifest
    name = manifest.source.file or (Path(source).name if isinstance(source, (str, os.PathLike)) else "")
    provenance, findings = replace(manifest.source, file=name), (*manifest.findings, *findings)
    return replace(captured, manifest=replace(manifest, source=provenance, findings=findings))


def _draft(
    captured: Captured, objective: str | None, folder: Path, names: list[str], options: TargetOptions
) -> Draft:
    manifest = captured.manifest
    programs = start_training(captured, objective, folder) if objective else None
    if programs:
        manifest = replace(manifest, training=programs.training.to_json())

    def compare(verifier: Verifier) -> Trace:
        report = verifier.report
        with own_randomness(seed=0):
            trace = verifier.against_original(captured.original)
        if report.passed and (takes_one_action(manifest, trace) or often_ties(report)):
            compare_scores(captured, names, options, trace, report)
        if report.passed and programs and captured.training:
            record_gradients(captured.training, programs, verifier, trace, folder)
        return trace

    graph = first_outputs(captured.graph, len(manifest.signature.outputs))
    by_name = {ACT: programs.act, STEP: programs.step} if programs else {}
    return Draft(PolicyGraph(graph, manifest, captured.fixed_batch), options, names, names, compare, by_name)


def _shape(value: Any) -> tuple[int, ...] | None:
    if value is None:
        return None
    with as_input_error(f"obs_shape={value!r} is no shape", "Pass a tuple of lengths, such as (84, 84, 4)."):
        return tuple(map(operator.index, [value] if isinstance(value, int) else value))


def _dict(keyword: str, value: Any, example: str) -> dict[str, Any]:
    with as_input_error(f"{keyword}={value!r} is no dict", f"Pass one such as {example}."):
        return dict(value or {})


def _outputs(outputs: str | Sequence[str]) -> tuple[str, ...]:
    names = tuple(
        filter(None, (name.strip() for name in (outputs.split(",") if isinstance(outputs, str) else outputs)))
    )
    if unknown := [name for name in names if name not in STANDARD_EXTRAS]:
        raise InputError(f"Unknown output {', '.join(unknown)}. Choose from: {', '.join(STANDARD_EXTRAS)}.")
    return names


def _objective(train: str | None) -> str | None:
    if train not in (None, *SETTINGS):
        raise InputError(f"Unknown objective {train!r} for --train. Choose from: {', '.join(SETTINGS)}.")
    return train


def _head(head: str | None) -> str | None:
    if head not in (None, *HEADS, "none"):
        raise InputError(f"Unknown head {head!r}. Choose from: {', '.join(HEADS)}, none.")
    return None if head == "none" else head
