"""A policy.onnx that policyport wrote. It is a whole policy already, and its manifest says what it means."""

from dataclasses import replace

import numpy as np

from policyport.contract import spaces
from policyport.contract.errors import InputError, as_input_error
from policyport.contract.findings import not_checked, note
from policyport.contract.manifest import METADATA_KEY, Manifest
from policyport.contract.reference import Original, Reference, ReferenceInput, ReferenceOutput, Witness
from policyport.contract.signature import Role, TensorSpec
from policyport.files.reading import parse_json
from policyport.frontends.onnx.converting import at_our_opset
from policyport.frontends.onnx.engine import Engine, open_engine
from policyport.frontends.onnx.reading import Model
from policyport.sources.base import LoadedGraph, Options

_KEYWORDS = (Role.ACTION_MASK, Role.REWARD, Role.TARGET_RETURN)


def carried_manifest(model: Model, origin: str) -> Manifest | None:
    """Read the file's manifest, if it has one that still matches the graph's inputs and outputs."""
    if METADATA_KEY not in model.metadata_props:
        return None
    origin = f"The manifest in {origin}"
    manifest = Manifest.from_json(parse_json(model.metadata_props.pop(METADATA_KEY), origin), origin)
    names = [value.name for value in (*model.graph.inputs, *model.graph.outputs)]
    return manifest if names == [spec.name for spec in manifest.signature.having(*Role)] else None


def describe_own(model: Model, manifest: Manifest, origin: str, options: Options) -> LoadedGraph:
    if manifest.kind != "policy":
        raise InputError(f"{origin} holds a model, not a policy. Export the original with --task step.")
    problem = f"cannot change {origin}, which policyport wrote. Export again from the original."
    options.allow_only(("env", "trace", "wrappers"), problem)
    with as_input_error(f"{origin} is not a valid ONNX model", "Export the policy again."):
        engine, batch = open_engine(model), manifest.targets["onnx"].batch
    text = "Checked against an earlier policy.onnx, not against the framework that it came from."
    added = [note("earlier-export", text)]
    if any(node.op_type in ("If", "Loop") for node in model.graph.all_nodes()):
        text = "Which sides of its branches were compared. To see that, add targets to the whole bundle."
        added.append(not_checked("branches", text))
    findings = tuple(dict.fromkeys((*manifest.findings, *added)))
    bare = replace(manifest, targets={}, files={}, training=None, findings=findings)
    original = Original(_reference(engine, bare, batch or 1), witness=Witness.OWN)
    return LoadedGraph(at_our_opset(model), bare, original, fixed_batch=batch)


def _reference(engine: Engine, manifest: Manifest, rows: int) -> Reference:
    signature = manifest.signature

    def act(query: ReferenceInput) -> ReferenceOutput:
        inputs = {x.name: spaces.pick(query.observation, x.path) for x in signature.having(Role.OBSERVATION)}
        inputs |= {x.name: getattr(query, x.role.value) for x in signature.having(*_KEYWORDS)}
        inputs |= {x.name: _noise(x, query.sample) for x in signature.having(Role.NOISE)}
        inputs |= {spec.name: values for spec, values in query.noise}
        inputs |= query.state or signature.initial_state(1)
        results = engine({name: array.repeat(rows, axis=0) for name, array in inputs.items()})
        action = {x.path: results[x.name][:1] for x in signature.having(Role.ACTION)}
        extras = {x.path: results[x.name][:1] for x in signature.having(Role.EXTRA)}
        state = {before.name: results[after.name][:1] for before, after in signature.state_pairs}
        return ReferenceOutput(spaces.nest(manifest.action_space, action), state, extras)

    return act


def _noise(spec: TensorSpec, sample: bool) -> np.ndarray:
    draw = np.random.standard_normal if spec.noise == "normal" else np.random.random_sample
    return (draw((1, *spec.shape)) if sample else spec.zeros(1) + spec.neutral).astype(np.float32)
