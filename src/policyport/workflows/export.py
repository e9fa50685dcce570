"""From a trained policy to a verified bundle."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from policyport import sources
from policyport.graph.tidy import first_outputs
from policyport.sources.bare_network import HEADS
from policyport.sources.captured import SourceOptions
from policyport.spec.bundle import PathLike, is_bundle
from policyport.spec.errors import InputError, as_input_error
from policyport.spec.signature import STANDARD_EXTRAS, Role
from policyport.spec.staging import Staging, staged
from policyport.spec.training import SETTINGS
from policyport.targets.base import PolicyGraph, TargetOptions
from policyport.verify.compare import DEFAULT_TOLERANCE
from policyport.verify.report import Report
from policyport.verify.verifier import often_ties, takes_one_action
from policyport.workflows.checking import DEFAULT_EPISODES, CheckOptions, optional_environment
from policyport.workflows.extend import extend
from policyport.workflows.isolation import own_randomness, quiet
from policyport.workflows.progress import announce
from policyport.workflows.publish import publish, target_names, write_targets
from policyport.workflows.scores import compare_scores
from policyport.workflows.training import Teaching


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
    opset: int = TargetOptions.opset,
    batch: int = TargetOptions.batch,
    prefix: str = TargetOptions.prefix,
    tolerance: float = DEFAULT_TOLERANCE,
    episodes: int = DEFAULT_EPISODES,
    target_return: float | None = None,
    trust: bool = False,
) -> Report:
    """Export the whole policy in `source` to the folder `out`, and prove that each file acts like it.

    `source` is a live policy or model, the path of a checkpoint or bundle, or "file.py:name". `env` is a
    Gymnasium id, a factory or an environment. `example` is one observation without a batch axis. Every other
    keyword is the option of that name in `policyport export --help`.

    Raises InputError for bad input, and VerificationError where a file acts differently. Either way `out`
    stays as it was.
    """
    names, target_options = target_names(to), TargetOptions(opset, batch, prefix)
    with quiet(), own_randomness(), optional_environment(env) as environment:
        checks = CheckOptions(environment, tolerance, episodes, target_return)
        options = SourceOptions(
            env=environment,
            normalizer=normalizer
            if normalizer is None or normalizer is False
            else _path(normalizer, "normalizer"),
            obs_shape=None if obs_shape is None else _shape(obs_shape),
            outputs=_outputs(outputs),
            rename=_names(rename),
            trust=trust,
            weights=None if weights is None else _path(weights, "weights"),
            example=example,
            example_state=example_state,
            head=_head(head),
            sample=sample,
            task=task,
            context=context,
            return_scale=return_scale,
            train=_objective(train),
        )
        with staged(out) as staging:
            job = extend if is_bundle(source) else _export
            report = job(source, staging, names, options, target_options, checks)
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=2)
    return report


def _export(
    source: Any,
    staging: Staging,
    names: list[str],
    options: SourceOptions,
    target_options: TargetOptions,
    checks: CheckOptions,
) -> Report:
    announce("Loading and tracing the policy")
    captured = sources.capture(source, options)
    signature = captured.manifest.signature
    if options.sample and not signature.having(Role.NOISE):
        raise InputError(
            "This policy is deterministic: it has no distribution to draw from. Leave out --sample."
        )
    teaching = Teaching.of(captured, options.train) if options.train else None
    policy = PolicyGraph(
        first_outputs(captured.graph, len(signature.outputs)), captured.manifest, captured.fixed_batch
    )
    manifest = write_targets(policy, names, staging.folder, target_options)
    verifier = checks.verifier(manifest, staging.folder, names)
    report = verifier.report
    report.notes = [note for note in report.notes if note not in captured.warnings]
    report.warnings += captured.warnings
    with own_randomness(seed=0):
        trace = verifier.against_original(captured.original)
    if report.passed and (takes_one_action(manifest, trace) or often_ties(report)):
        compare_scores(captured, names, target_options, trace, report)
    if report.passed and teaching:
        manifest = teaching.write(manifest, staging.folder, trace, report)
    publish(staging, manifest, trace, report)
    return report


def _path(value: Any, option: str) -> Path:
    with as_input_error(f"{option}= is no path", "Pass the file as a str or Path."):
        return Path(value).expanduser()


def _shape(value: Any) -> tuple[int, ...]:
    with as_input_error(f"obs_shape={value!r} is no shape", "Pass a tuple of lengths, such as (84, 84, 4)."):
        return tuple(map(operator.index, [value] if isinstance(value, int) else value))


def _names(rename: Any) -> dict[str, str]:
    with as_input_error(f"rename={rename!r} is no dict", 'Pass old and new names, as in {"obs": "s_t"}.'):
        return dict(rename or {})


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
    if head not in (None, *HEADS):
        raise InputError(f"Unknown head {head!r}. Choose from: {', '.join(HEADS)}.")
    return None if head == "none" else head
