"""A policy.onnx that policyport wrote. It is a whole policy already, and its manifest says what it means."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from policyport.sources.captured import Captured, SourceOptions, flags
from policyport.sources.onnx_file.converting import at_our_opset
from policyport.sources.onnx_file.engine import Engine, open_engine
from policyport.spec import spaces
from policyport.spec.errors import InputError, as_input_error
from policyport.spec.limits import parse_json
from policyport.spec.manifest import METADATA_KEY, Manifest
from policyport.spec.reference import Answer, Original, Query, Reference
from policyport.spec.signature import Role, TensorSpec

_KEYWORDS = (Role.ACTION_MASK, Role.REWARD, Role.TARGET_RETURN)


def carried_manifest(model: ir.Model, origin: str) -> Manifest | None:
    """None also where another tool has changed the graph's ends since, so that it no longer applies."""
    if METADATA_KEY not in model.metadata_props:
        return None
    origin = f"The manifest in {origin}"
    manifest = Manifest.from_json(parse_json(model.metadata_props.pop(METADATA_KEY), origin), origin)
    names = [value.name for value in (*model.graph.inputs, *model.graph.outputs)]
    return manifest if names == [spec.name for spec in manifest.signature.having(*Role)] else None


def capture_own(model: ir.Model, manifest: Manifest, origin: str, options: SourceOptions) -> Captured:
    if manifest.kind != "policy":
        raise InputError(f"{origin} holds a model, not a policy. Export the original with --task step.")
    if others := [name for name in options.given() if name not in ("env", "trust")]:
        raise InputError(
            f"{flags(others)} cannot change {origin}, which policyport wrote. Export again from the original."
        )
    with as_input_error(f"{origin} is not a valid ONNX model", "Export the policy again."):
        engine, batch = open_engine(model), manifest.targets["onnx"].batch
    note = "Checked against an earlier policy.onnx, not against the framework that it came from."
    notes = tuple(dict.fromkeys((*manifest.notes, note)))
    bare = replace(manifest, targets={}, files={}, training=None, notes=notes)
    return Captured(
        at_our_opset(model), bare, Original(_reference(engine, bare, batch or 1)), fixed_batch=batch
    )


def _reference(engine: Engine, manifest: Manifest, rows: int) -> Reference:
    signature = manifest.signature

    def act(query: Query) -> Answer:
        inputs = {x.name: spaces.pick(query.observation, x.path) for x in signature.having(Role.OBSERVATION)}
        inputs |= {x.name: getattr(query, x.role.value) for x in signature.having(*_KEYWORDS)}
        inputs |= {x.name: _noise(x, query.sample) for x in signature.having(Role.NOISE)}
        inputs |= query.state or signature.initial_state(1)
        results = engine({name: array.repeat(rows, axis=0) for name, array in inputs.items()})
        action, extras = (
            {x.path: results[x.name][:1] for x in signature.having(role)}
            for role in (Role.ACTION, Role.EXTRA)
        )
        state = {before.name: results[after.name][:1] for before, after in signature.state_pairs}
        return Answer(spaces.nest(manifest.action_space, action), state, extras)

    return act


def _noise(spec: TensorSpec, sample: bool) -> np.ndarray:
    draw = np.random.standard_normal if spec.noise == "normal" else np.random.random_sample
    return (draw((1, *spec.shape)) if sample else spec.zeros(1) + spec.neutral).astype(np.float32)
