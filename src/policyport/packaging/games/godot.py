"""The convention of the Godot RL Agents plug-in, as its sync.gd and ONNXInference.cs have it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from policyport.bundle.reading import Bundle
from policyport.contract.errors import InputError
from policyport.contract.findings import Finding, note
from policyport.contract.manifest import Manifest
from policyport.contract.names import identifiers
from policyport.contract.signature import Role, TensorSpec
from policyport.contract.spaces import describe
from policyport.contract.trace import Arrays
from policyport.graph import stages
from policyport.graph.builder import Builder, Tensor, op
from policyport.graph.free_batch import pin_batch
from policyport.graph.tidy import tidy
from policyport.packaging.base import Package, PackageOptions, spelled_out
from policyport.packaging.games.conversions import (
    SCALE_ACTIONS,
    SHIFT_CHOICES,
    Conversion,
    agreed_jobs,
    shifts,
)
from policyport.packaging.games.heads import ActionHead, heads_of, is_unbounded
from policyport.packaging.games.wrapping import call_policy, filled, join, spans, split
from policyport.packaging.games.writing import as_floats, read_for_an_engine, write_checked
from policyport.runtime.batching import any_rows
from policyport.runtime.runners import Runner
from policyport.targets.base import PolicyGraph
from policyport.templating import render

_BEST = 1.0  # older copies of the plug-in take the first choice unless another scores above zero
_NOT_CHOSEN = -1000.0  # the exponential of this is zero even in double precision, so it is never drawn


@dataclass(frozen=True)
class Scaling:
    """How the game gets a continuous action back from the ±1 to which the plug-in clamps it."""

    middle: np.ndarray
    half_range: np.ndarray


@dataclass(frozen=True)
class Layout:
    """What stands where in `obs` and `output`."""

    observed: tuple[TensorSpec, ...]
    heads: list[ActionHead]
    scalings: dict[str, Scaling]  # by the name of each action whose bounds pass ±1
    logits: str | None  # the extra output that holds the scores

    @property
    def has_log_stds(self) -> bool:
        """Say whether a log standard deviation follows each mean, as it must beside any discrete head."""
        return not all(head.is_continuous for head in self.heads)


def write(bundle: Bundle, out: Path, options: PackageOptions) -> Package:
    policy = read_for_an_engine(bundle)
    layout = _layout(policy)
    jobs = agreed_jobs(_conversions(layout), options.settings, (SCALE_ACTIONS, SHIFT_CHOICES), "Godot")
    model, findings = _wrap(policy, layout), jobs + _notes(bundle.manifest, layout)
    labels = identifiers(spec.name for spec in layout.observed)
    readme = render(
        __package__,
        "godot.md",
        parts=list(zip(labels, layout.observed, spans(layout.observed), strict=True)),
        entries=_action_space(layout.heads),
        notes=spelled_out(findings),
    )
    write_checked(bundle, out, options.name, model, readme, {"Godot": partial(_plug_in, layout)})
    usage = f"Set {options.name}.onnx as the Sync node's model. README.md there says what the game gives it."
    return Package(options.name, out, [note("usage", usage), *findings])


def _layout(policy: PolicyGraph) -> Layout:
    signature, heads = policy.manifest.signature, heads_of(policy)
    if state := signature.having(Role.STATE):
        raise InputError(
            f"This policy has memory ({', '.join(spec.name for spec in state)}), and the Godot RL Agents "
            "plug-in feeds none back, so it would start anew at every step. Export with --to c, and call "
            "that from a GDExtension."
        )
    observed = tuple(spec for spec in signature.inputs if spec.role is not Role.NOISE)
    scalings = {head.spec.name: scaling for head in heads if (scaling := _scaling(head))}
    return Layout(observed, heads, scalings, _logits(policy.manifest, heads))


def _scaling(head: ActionHead) -> Scaling | None:
    low, high = np.ravel(head.leaf.low), np.ravel(head.leaf.high)
    if not head.is_continuous or np.abs([low, high]).max() <= 1:
        return None
    if is_unbounded(head.leaf):
        raise InputError(
            f"The Godot RL Agents plug-in clamps actions to ±1, and {head.spec.name!r} has no bounds by "
            f"which to scale it into that range: it is {describe(head.leaf)}. Export the policy with its "
            "bounds, as in --head clip --set action_bounds=-1,1."
        )
    return Scaling((high + low) / 2, np.where(high > low, (high - low) / 2, 1))


def _logits(manifest: Manifest, heads: list[ActionHead]) -> str | None:
    """Find the policy's own logits, where they are laid out as the plug-in reads them."""
    if len(heads) > 1 or manifest.has_action_wrappers:  # which may turn one choice into another
        return None
    wanted = (("logits",), (sum(heads[0].branches),))
    return next((x.name for x in manifest.signature.having(Role.EXTRA) if (x.path, x.shape) == wanted), None)


def _wrap(policy: PolicyGraph, layout: Layout) -> ir.Model:
    builder, noise = Builder(), policy.manifest.signature.having(Role.NOISE)
    obs = builder.input("obs", np.float32, [spans(layout.observed)[-1][1]])
    state = builder.input("state_ins", np.float32, [])
    neutral = {spec.name: filled(obs, spec.shape, spec.neutral) for spec in noise}
    outputs = call_policy(policy, split(obs, layout.observed) | neutral)
    if layout.logits:
        output = _raised(outputs[layout.logits], layout.heads[0].branches)
    else:
        output = join([part for head in layout.heads for part in _parts(head, outputs, layout)])
    model = builder.build({"obs": obs, "state_ins": state}, {"output": output, "state_outs": state})
    if policy.fixed_batch:
        pin_batch(model, 1)  # the plug-in runs one agent at a time
    return tidy(model)


def _parts(head: ActionHead, outputs: Mapping[str, Tensor], layout: Layout) -> list[Tensor]:
    """Give a head's share of `output`."""
    action = outputs[head.spec.name].reshape((head.size,))
    if not head.is_continuous:
        choices = head.choices(action)
        return [_scores(stages.window(choices, 1, i, i + 1), n) for i, n in enumerate(head.branches)]
    if scaling := layout.scalings.get(head.spec.name):
        action = (action - scaling.middle) / scaling.half_range
    return [action, filled(action, (head.size,), 0)] if layout.has_log_stds else [action]


def _scores(choice: Tensor, count: int) -> Tensor:
    """Make the logits of a certain choice."""
    is_chosen = op("Equal", choice, np.arange(count, dtype=np.int32))
    return op("Where", is_chosen, _BEST, _NOT_CHOSEN).typed((count,))


def _raised(logits: Tensor, branches: list[int]) -> Tensor:
    """Shift each branch's logits so that the best is above zero, which leaves its odds as they are."""
    stops = np.cumsum(branches).tolist()
    parts = [
        stages.window(logits, 1, stop - count, stop) for count, stop in zip(branches, stops, strict=True)
    ]
    return join([part - op("ReduceMax", part, [1]) + _BEST for part in parts])


def _plug_in(layout: Layout, file: Runner) -> Runner:
    """Model the plug-in, and a game that follows the README."""

    def step(inputs: Mapping[str, np.ndarray]) -> Arrays:
        feed = {"obs": as_floats(inputs, layout.observed), "state_ins": np.ones(1, np.float32)}
        (unread,), actions = file(feed)["output"], {}
        is_means_only = not layout.has_log_stds and len(unread) == sum(head.size for head in layout.heads)
        for head in layout.heads:
            if head.is_continuous:
                action = np.clip(unread[: head.size], -1, 1)
                unread = unread[head.size * (1 if is_means_only else 2) :]
                if scaling := layout.scalings.get(head.spec.name):
                    action = (scaling.middle + scaling.half_range * action).astype(np.float32)
                actions[head.spec.name] = action.reshape(1, *head.spec.shape)
            else:
                *scores, unread = np.split(unread, np.cumsum(head.branches))
                choices = [x.argmax() if x.max() > 0 else 0 for x in scores]  # as its older copies do
                actions[head.spec.name] = head.action_of(np.array(choices))
        return actions

    return any_rows(step, 1)


def _action_space(heads: list[ActionHead]) -> list[tuple[str, int, str]]:
    """List the key, size and type of each entry of `get_action_space`."""
    entries = []
    for head in heads:
        kind, sizes = ("continuous", [head.size]) if head.is_continuous else ("discrete", head.branches)
        for index, size in enumerate(sizes):
            entries.append((f"{head.label}_{index}" if len(sizes) > 1 else head.label, size, kind))
    keys = identifiers(key for key, _, _ in entries)
    return [(key, size, kind) for key, (_, size, kind) in zip(keys, entries, strict=True)]


def _conversions(layout: Layout) -> list[Conversion]:
    scalings = [
        Conversion(
            SCALE_ACTIONS,
            f"The plug-in clamps actions to ±1, so `{head.label}` can only pass it scaled into that range",
            f"multiply by {_numbers(scaling.half_range)} and add {_numbers(scaling.middle)} in `set_action`, "
            f"to scale `{head.label}` back from ±1",
        )
        for head in layout.heads
        if (scaling := layout.scalings.get(head.spec.name))
    ]
    return scalings + shifts(layout.heads)


def _notes(manifest: Manifest, layout: Layout) -> list[Finding]:
    if layout.logits:
        text = "With Deterministic Inference off, the plug-in draws from the policy's logits."
        return [note("engine-draws", text)]
    if layout.has_log_stds or manifest.signature.having(Role.NOISE):
        text = "The action is the deterministic one, even with Deterministic Inference off."
        return [note("deterministic", text)]
    return []


def _numbers(values: np.ndarray) -> str:
    texts = [f"{value:.8g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
