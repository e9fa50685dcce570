"""From a trained policy to a verified bundle."""

import logging
import operator
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from policyport.bundle.reading import is_bundle
from policyport.bundle.staging import staged
from policyport.capture.assemble import Captured
from policyport.capture.heads import HEADS
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.facts import Facts
from policyport.contract.reference import DEFAULT_TOLERANCE
from policyport.contract.signature import STANDARD_EXTRAS
from policyport.contract.targets import target_names
from policyport.contract.trace import Trace
from policyport.contract.training import ACT, OBJECTIVES, STEP
from policyport.files.arrays import Recording
from policyport.files.reading import PathLike, as_path
from policyport.frontends.patches import own_randomness, quiet
from policyport.graph.tidy import first_outputs
from policyport.robots.formats.reading import read_controller
from policyport.sources import registry
from policyport.sources.base import Options, Request, TrainedIn, flags
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.verification.report import Report
from policyport.verification.verifier import Verifier, often_ties, takes_one_action
from policyport.workflows.branches import ForceableTargets
from policyport.workflows.checking import DEFAULT_EPISODES, CheckOptions
from policyport.workflows.environments import opened, resolve_environment, wants_left
from policyport.workflows.extend import draft_from_bundle
from policyport.workflows.identity import checkpoint_sha256
from policyport.workflows.loading import capture
from policyport.workflows.precision import PrecisionOptions, taking_precision
from policyport.workflows.publish import Draft, publish
from policyport.workflows.scores import compare_scores
from policyport.workflows.training import record_gradients, start_training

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
    unroll: bool | None = None,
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
    expect_fall: bool = False,
) -> Report:
    """Export a whole policy, and prove that each file acts like it.

    Args:
        source: A live policy or model, the path of a checkpoint or a bundle, or "file.py:name".
        out: The bundle's folder. An earlier bundle there is replaced only by one that passed.
        to: The targets to write. ONNX is always one of them.
        env: A Gymnasium id, a factory or an environment, which tells the spaces and wrappers, and is played.
        normalizer: A file of statistics, or False to build none in.
        controller: A robot's deployment settings, to build in. `env` may then be a MuJoCo scene.
        wrappers: "leave" leaves the environment's wrappers to you. Otherwise each is built in.
        example: One observation, without a batch axis.
        example_state: The state that a module's forward pass takes as an episode starts.
        settings: Facts that the files lack, by name, as `--set` gives them.
        trace: A recording of the real policy, as from `record`, which every file must match too.
        precision: "float16" or "int8", for the targets that take it. They are then accepted by their return
            in `env`, within `max_loss`, or else by their actions on `trace`, within `max_error`.
        expect_fall: Export a controller although its robot falls as it walks forward in the scene `env`.

    Every other keyword is the option of that name in `policyport export --help`. With a bundle as the
    source, `opset`, `batch`, `unroll`, `prefix` and `tolerance` default to its own.

    Returns:
        The report of the checks, with any notes and warnings.

    Raises:
        MissingFacts: The action depends on facts that the files do not give. It names them all.
        InputError: The source or an option is wrong. `out` stays as it was.
        VerificationError: A file acts differently from the original. `out` stays as it was.
    """
    names = target_names(["onnx", *target_names(to)])
    chosen: dict[str, Any] = _given(opset=opset, batch=batch, unroll=unroll, prefix=prefix)
    target_options, leave = TargetOptions(**chosen), wants_left(wrappers)
    reduction = PrecisionOptions.of(precision, max_loss, max_error, env is not None, bool(trace))
    request = Request(
        _outputs(outputs), sample, _head(head), _dict("rename", rename, '{"obs": "s_t"}'), _objective(train)
    )
    given = [
        *_given(env=env, trace=trace, controller=controller, wrappers=wrappers, obs_shape=obs_shape),
        *_given(weights=weights, config=config, example=example, example_state=example_state, task=task),
        *_given(
            normalizer=normalizer or None,
            context=context,
            return_scale=return_scale,
            settings=settings or None,
        ),
        *_given(no_normalizer=True if normalizer is False else None),
        *request.given,
    ]
    options = Options(
        obs_shape=_shape(obs_shape),
        trust=trust,
        facts=_given_facts(settings, normalizer=normalizer, context=context, return_scale=return_scale),
        request=request,
        given=given,
        weights=None if weights is None else as_path(weights),
        config=None if config is None else as_path(config),
        example=example,
        example_state=example_state,
        task=task,
    )
    recording = Recording.read(as_path(trace)) if trace else None
    checks = CheckOptions(
        None,
        DEFAULT_TOLERANCE if tolerance is None else tolerance,
        episodes,
        target_return,
        recording,
        expect_fall,
    )
    with quiet(), own_randomness(), staged(out) as staging, ExitStack() as closing:
        if is_bundle(source):
            options.allow_only(
                ("env", "trace"), "cannot change a bundle. Export again from the original policy."
            )
            draft = draft_from_bundle(source, staging.folder, names, chosen, reduces=bool(reduction))
            if tolerance is None and draft.earlier:
                checks = replace(checks, tolerance=draft.earlier.tolerance)
        else:
            if reduction:
                taking_precision(names)
            thing = registry.locate(source)
            closing.enter_context(_plain_operators())
            options, env = _resolve(thing, options, env, leave, controller, recording, closing)
            if env is None:  # where it cannot be played after all, a lower precision needs another judge
                reduction = PrecisionOptions.of(precision, max_loss, max_error, False, bool(trace))
            captured = _named(
                capture(thing, options, recording, checks.tolerance),
                weights or source,
                options.weights or thing,
            )
            draft = _draft(captured, request.train, staging.folder, names, target_options)
        checks = replace(checks, env=closing.enter_context(opened(env, draft.policy.manifest)))
        if checks.env:
            checks.env.kept.keepers = options.wrappers.keepers
        report = publish(draft, staging, checks, reduction)
    for text in report.warnings:
        warnings.warn(text, stacklevel=2)
    return report


def _resolve(
    thing: Any,
    options: Options,
    env: Any,
    leave: bool,
    controller: PathLike | None,
    recording: Recording | None,
    closing: ExitStack,
) -> tuple[Options, Any]:
    """Read all that surrounds the policy, once. Returns that as options, and the environment to play in."""
    if controller and options.request.train:
        raise InputError("--train needs a policy with no state, and a controller has some. Leave one out.")
    robot = read_controller(as_path(controller), options.facts) if controller else None
    source = registry.source_for(thing)
    trained_in = source.trained_in(thing, options.trust) if source else TrainedIn()
    resolved = resolve_environment(env, trained_in, leave, bool(robot), options.facts, closing)
    # Outside a controller or a wrapper, a recording holds other observations than the policy's own.
    recorded = recording.arrays if recording and not (robot or resolved.wrappers.observation_space) else {}
    options = replace(
        options, env=resolved.spec, wrappers=resolved.wrappers, controller=robot, recorded=recorded
    )
    return options, resolved.playable


def _plain_operators() -> AbstractContextManager[None]:
    if "torch" not in sys.modules:
        return nullcontext()
    from policyport.frontends.pytorch.operators import plain_operators

    return plain_operators()


def _given(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}


def _given_facts(settings: Mapping[str, Any] | None, **keywords: Any) -> Facts:
    """Join `settings` with the facts that also have `keywords` of their own."""
    given = _dict("settings", settings, '{"action": "mean"}')
    for name, value in _given(**keywords).items():
        if given.setdefault(name, value) is not value:
            raise InputError(f"{flags([name])} and --set {name} both give that fact. Leave one out.")
    return Facts(given)


def _named(captured: Captured, given: Any, found: Any) -> Captured:
    """Add to the manifest what not every source knows: the name of the user's file, and its hash."""
    manifest = captured.manifest
    if not manifest.source.file and isinstance(given, (str, os.PathLike)):
        manifest = replace(manifest, source=replace(manifest.source, file=Path(given).name))
    if isinstance(found, Path):
        with suppress(OSError):  # a file in the folder that loading had no need to read
            manifest = replace(manifest, checkpoint_sha256=checkpoint_sha256(found, manifest.source.file))
    return replace(captured, manifest=manifest)


def _draft(
    captured: Captured, objective: str | None, folder: Path, names: list[str], options: TargetOptions
) -> Draft:
    manifest = captured.manifest
    programs = start_training(captured, objective, folder) if objective else None
    if programs:
        manifest = replace(manifest, training=programs.training.to_json())

    def compare(verifier: Verifier) -> Trace:
        report = verifier.report
        branches = ForceableTargets(captured.decisions, names) if captured.decisions else None
        with own_randomness(seed=0):
            trace = verifier.against_original(captured.original, branches)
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
    if train not in (None, *OBJECTIVES):
        raise InputError(f"Unknown objective {train!r} for --train. Choose from: {', '.join(OBJECTIVES)}.")
    return train


def _head(head: str | None) -> str | None:
    if head not in (None, *HEADS, "none"):
        raise InputError(f"Unknown head {head!r}. Choose from: {', '.join(HEADS)}, none.")
    return None if head == "none" else head
