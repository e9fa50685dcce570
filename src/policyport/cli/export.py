"""policyport export"""

import re
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

import policyport
from policyport.cli.options import TARGET_LIST, Env, Episodes, Json, TargetReturn, Tolerance, Verbose, pairs
from policyport.cli.results import print_report
from policyport.cli.terminal import working
from policyport.contract.errors import InputError, MissingFacts
from policyport.contract.names import printable

if TYPE_CHECKING:
    from policyport.verification.report import Report


_EXAMPLES = (
    "model.zip -o out --env HalfCheetah-v4",
    "policy.py:make_policy -o out --weights policy.pth --obs-shape 17 --to tflite,c",
    "policy.onnx -o out --controller deploy.yaml --env scene.xml --to c",
)
# An option that no group lists stands in the last.
_GROUPS = {
    "Where to": ("out", "to"),
    "The policy, and what its files lack": (
        *("weights", "config", "obs_shape", "normalizer", "no_normalizer", "head", "settings", "trust"),
        *("controller", "wrappers"),
    ),
    "What the files take and give": ("sample", "outputs", "rename", "train"),
    "The checks": ("env", "trace", "episodes", "tolerance", "expect_fall"),
    "Lower precision": ("precision", "max_loss", "max_error"),
    "For one target": ("opset", "batch", "unroll", "prefix"),
    "Decision Transformer": ("task", "context", "return_scale", "target_return"),
    "Output": (),
}


class ExportCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            formatter.write("".join(f"  policyport export {example}\n" for example in _EXAMPLES))
        left = {x.name: record for x in self.get_params(ctx) if (record := x.get_help_record(ctx))}
        for title, names in {"Argument": ("source",), **_GROUPS}.items():
            with formatter.section(title):
                formatter.write_dl([left.pop(name) for name in names or list(left)])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from policyport.sources.registry import all_settings

        with formatter.section("Facts for --set, which the export asks for where the files lack them"):
            formatter.write_dl(list(all_settings()))


def export(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A checkpoint or run folder, file.py:name, a Hugging Face id, or a bundle."
        ),
    ],
    out: Annotated[str, Option("--out", "-o", metavar="DIR", help="The bundle's folder.")],
    to: Annotated[
        list[str] | None, Option(metavar="LIST", help=f"Any of {TARGET_LIST}; onnx is always written.")
    ] = None,
    env: Env = None,
    weights: Annotated[str | None, Option(metavar="FILE", help="A state dict for file.py:name.")] = None,
    normalizer: Annotated[
        str | None,
        Option(metavar="FILE", help="A saved VecNormalize, a robot checkpoint, or .npz or .json statistics."),
    ] = None,
    no_normalizer: Annotated[bool, Option("--no-normalizer", help="Build no normaliser in.")] = False,
    obs_shape: Annotated[
        str | None, Option(metavar="SHAPE", help="Of one observation: 47, or 84,84,4.")
    ] = None,
    head: Annotated[
        str | None, Option(metavar="KIND", help="For a bare network: argmax, tanh, clip, rescale or none.")
    ] = None,
    sample: Annotated[bool, Option("--sample", help="Draw actions from noise inputs.")] = False,
    outputs: Annotated[
        list[str] | None,
        Option(metavar="LIST", help="Extra outputs: q_values, logits, value, log_prob, chunk."),
    ] = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a tensor. Repeatable.")
    ] = None,
    task: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Decision Transformer: step, reinforcement-learning or feature-extraction."
        ),
    ] = None,
    context: Annotated[
        int | None, Option(metavar="N", help="Decision Transformer: the steps that it saw in training.")
    ] = None,
    return_scale: Annotated[
        float | None, Option(metavar="X", help="Decision Transformer: what training divided returns by.")
    ] = None,
    train: Annotated[
        str | None, Option(metavar="KIND", help="Add a training step: dqn, ppo or imitation.")
    ] = None,
    opset: Annotated[int | None, Option(metavar="N", help="ONNX: the opset, 18.")] = None,
    batch: Annotated[int | None, Option(metavar="N", help="TFLite: the fixed batch size, 1.")] = None,
    unroll: Annotated[
        bool | None, Option("--unroll/--no-unroll", help="TFLite: write no IF or WHILE, for TFLite Micro.")
    ] = None,
    prefix: Annotated[
        str | None, Option(metavar="NAME", help="C: the prefix of every symbol, policy.")
    ] = None,
    precision: Annotated[
        str | None, Option(metavar="TYPE", help="Store weights in float16 or int8. Needs --env or --trace.")
    ] = None,
    max_loss: Annotated[
        float | None,
        Option(metavar="X", help="--precision: the share of the return's gain that may be lost, 0.03."),
    ] = None,
    max_error: Annotated[
        float | None,
        Option(
            metavar="X",
            help="--precision: the actions' error, or the share that may differ. Needed with no --env.",
        ),
    ] = None,
    config: Annotated[
        str | None, Option(metavar="FILE", help="The run's config, if it is not beside the checkpoint.")
    ] = None,
    controller: Annotated[
        str | None, Option(metavar="FILE", help="A robot's deployment settings, to build in around it.")
    ] = None,
    wrappers: Annotated[
        str | None,
        Option(metavar="leave", help="Leave the environment's wrappers to you, instead of building them in."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="A fact that the files lack. Repeatable."),
    ] = None,
    trace: Annotated[
        str | None,
        Option(metavar="FILE", help="A recording of the real policy, which the export must match."),
    ] = None,
    tolerance: Tolerance = None,
    episodes: Episodes = 3,
    target_return: TargetReturn = None,
    expect_fall: Annotated[
        bool, Option("--expect-fall", help="Export although the robot falls in the scene of --env.")
    ] = False,
    trust: Annotated[bool, Option("--trust", help="Let the checkpoint run the code that it names.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Export a policy, verify it, and write the bundle."""
    with working(as_json, verbose):
        # RL frameworks import TensorBoard, which spends seconds on TensorFlow unless this module exists.
        sys.modules.setdefault("tensorboard.compat.notf", ModuleType("notf"))
        if normalizer is not None and no_normalizer:
            raise InputError("--normalizer and --no-normalizer contradict each other. Pass one of them.")
        exporting = partial(
            policyport.export,
            source,
            out,
            to=to or (),
            env=env,
            weights=weights,
            normalizer=False if no_normalizer else normalizer,
            obs_shape=None if obs_shape is None else _shape(obs_shape),
            head=head,
            sample=sample,
            outputs=",".join(outputs or []).split(","),
            rename=pairs(rename or [], "--rename", "a new name", "obs=s_t"),
            task=task,
            context=context,
            return_scale=return_scale,
            train=train,
            opset=opset,
            batch=batch,
            unroll=unroll,
            prefix=prefix,
            config=config,
            controller=controller,
            wrappers=wrappers,
            trace=trace,
            tolerance=tolerance,
            episodes=episodes,
            target_return=target_return,
            trust=trust,
            precision=precision,
            max_loss=max_loss,
            max_error=max_error,
            expect_fall=expect_fall,
        )
        given = pairs(settings or [], "--set", "a value", "action=mean")
    report = _with_answers(exporting, given, as_json, verbose)
    print_report(report, as_json, f"Verified, and written to {out}")


def _with_answers(
    exporting: Callable[..., "Report"], given: dict[str, str], as_json: bool, verbose: bool
) -> "Report":
    """Export. At a terminal, ask for any open facts there, and go on."""
    from policyport.cli.questions import ask, can_ask
    from policyport.contract.facts import flags_for

    answers: dict[str, Any] = {}
    while True:
        try:
            with working(as_json, verbose, will_ask=can_ask() and not as_json):
                return exporting(settings=given | answers)
        except MissingFacts as missing:
            try:
                answers |= ask(missing.questions)
            except typer.Abort:
                with working(as_json, verbose):
                    raise missing from None
            typer.echo(f"\nNext time, pass: {printable(flags_for(answers.items()))}", err=True)


def _shape(text: str) -> tuple[int, ...]:
    lengths = [part for part in re.split(r"[\s,x×]+", text.strip("()[] ")) if part]
    if not lengths or not all(part.isdecimal() for part in lengths):
        raise InputError(f"--obs-shape {text} is no shape. Write it like 47, or 84,84,4.")
    return tuple(map(int, lengths))
