"""A model in a Triton model repository, for the ONNX Runtime backend."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from policyport.bundle.reading import Bundle
from policyport.contract.manifest import METADATA_KEY
from policyport.contract.shell import command_line
from policyport.contract.signature import Role, Signature, TensorSpec
from policyport.contract.targets import ONNX
from policyport.deploy.packaging.base import Package, PackageOptions, copy_file, write_file
from policyport.deploy.packaging.folder import whole_folder
from policyport.deploy.sequences import IDLE_SECONDS, MAX_EPISODES
from policyport.templating import render

MAX_BATCH = 256
INSTANCES = 2  # Triton's default on a CPU, stated because its limit on episodes is for each instance

_TYPES = {"float32": "TYPE_FP32", "int32": "TYPE_INT32", "uint8": "TYPE_UINT8", "bool": "TYPE_BOOL"}


def write(bundle: Bundle, out: Path, options: PackageOptions) -> Package:
    bundle.require_target("onnx")
    signature, fixed_batch = bundle.manifest.signature, bundle.manifest.targets["onnx"].batch
    scalar_states = [pair for pair in signature.state_pairs if not _dims(pair[0], fixed_batch)]
    with whole_folder(out / options.name) as folder:
        write_file(folder / "config.pbtxt", _config(options.name, signature, fixed_batch))
        file = folder / "1" / "model.onnx"
        if scalar_states:
            write_file(file, _with_states_as_columns(bundle.folder / ONNX.path, scalar_states))
        else:
            copy_file(bundle, ONNX.path, file)
    command = command_line("tritonserver", f"--model-repository={out.absolute()}")
    notes = [f"Run: {command}", *_notes_for_clients(signature, fixed_batch)]
    if quote(options.name) != options.name:
        notes.append(
            "Triton does not decode URLs, so its HTTP client will not find a model of this name. "
            "Choose a --name of ASCII letters, digits, hyphens and underscores."
        )
    return Package(options.name, out / options.name, notes)


def _notes_for_clients(signature: Signature, fixed_batch: int | None) -> list[str]:
    notes = []
    if signature.state_pairs:
        notes.append(
            "Triton keeps the state: give each episode a sequence_id, sequence_start at its first step and "
            f"sequence_end at its last. Without that it holds one of {MAX_EPISODES:,} places until it has "
            f"been idle for {IDLE_SECONDS // 60} minutes."
        )
    if fixed_batch:
        notes.append(f"Triton cannot batch this policy, so each request holds {fixed_batch} row(s).")
    elif signature.state_pairs:
        notes.append("Each request holds one row. Triton batches the steps of different episodes.")
    if noise := signature.having(Role.NOISE):
        notes.append(f"Clients must draw {', '.join(f'{spec.name} ({spec.noise})' for spec in noise)}.")
    # A check inside the graph would fail the whole batch, and so the requests of other clients.
    unchecked = "NaN and infinity"
    if any(spec.mask_groups for spec in signature.inputs):
        unchecked += ", and on a mask that allows nothing"
    notes.append(
        f"Triton checks no values, so clients must: it acts on {unchecked}. `policyport serve` refuses those."
    )
    return notes


def _with_states_as_columns(file: Path, pairs: Sequence[tuple[TensorSpec, TensorSpec]]) -> bytes:
    """Give states of the shape [batch] the shape [batch, 1]. Triton's states have no `reshape`."""
    model = ir.load(file)
    graph = model.graph
    ends = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for before, after in pairs:
        state, next_state = ends[before.name], ends[after.name]
        column, next_column = (
            ir.Value(name=value.name, type=value.type, shape=ir.Shape([*(value.shape or ()), 1]))
            for value in (state, next_state)
        )
        graph.inputs[graph.inputs.index(state)] = column
        graph.outputs[graph.outputs.index(next_state)] = next_column
        flat = ir.Value()
        state.replace_all_uses_with(flat)
        next_state.name = None
        graph.extend([*_reshape(column, [-1], flat), *_reshape(next_state, [-1, 1], next_column)])
    graph.sort()
    NameFixPass()(model)
    model.metadata_props.pop(METADATA_KEY, None)  # that signature is no longer this file's
    return ir.to_proto(model).SerializeToString()


def _reshape(value: ir.Value, shape: list[int], result: ir.Value) -> list[ir.Node]:
    constant = ir.node("Constant", [], {"value": ir.tensor(shape, ir.DataType.INT64)})
    return [constant, ir.node("Reshape", [value, *constant.outputs], outputs=[result])]


def _config(name: str, signature: Signature, fixed_batch: int | None) -> str:
    return render(
        __package__,
        "config.pbtxt",
        name=name,
        signature=signature,
        fixed_batch=fixed_batch,
        max_batch=MAX_BATCH,
        max_episodes=MAX_EPISODES,
        idle_seconds=IDLE_SECONDS,
        instances=INSTANCES,
        types=_TYPES,
        dims=_dims,
        quoted=_quoted,
    )


def _dims(spec: TensorSpec, fixed_batch: int | None) -> list[int]:
    """Triton adds the batch axis itself, unless its length is fixed."""
    return [fixed_batch, *spec.shape] if fixed_batch else list(spec.shape)


def _quoted(text: str) -> str:
    """A string in protobuf's text format."""
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in text.encode()
    )
    return f'"{"".join(plain)}"'
