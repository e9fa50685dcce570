"""The Open Inference Protocol v2 over HTTP, with Triton's binary tensor and sequence extensions."""

import math
from typing import Any

import numpy as np
from starlette.responses import Response

from policyport._version import __version__
from policyport.contract.errors import InputError
from policyport.contract.signature import TensorSpec
from policyport.contract.targets import TARGETS
from policyport.contract.trace import Arrays
from policyport.serving.bodies import json_array, parse_object, to_json
from policyport.serving.episodes import Episodes, SequenceStep
from policyport.serving.issued_states import Advance, act_on_carried_state
from policyport.serving.model import VERSION, Model, brief, check_rows

JSON_LENGTH = "inference-header-content-length"
SERVER_METADATA = {"name": "policyport", "version": __version__, "extensions": ["binary_tensor_data"]}

_DATATYPES = {"float32": "FP32", "int32": "INT32", "uint8": "UINT8", "bool": "BOOL"}
_ON_THE_WIRE = {"float32": "<f4", "int32": "<i4", "uint8": "u1", "bool": "u1"}


def metadata(model: Model) -> dict[str, Any]:
    def describe(spec: TensorSpec) -> dict[str, Any]:
        return {"name": spec.name, "datatype": _DATATYPES[spec.dtype], "shape": [-1, *spec.shape]}

    return {
        "name": model.name,
        "versions": [VERSION],
        "platform": TARGETS[model.target].platform,
        "inputs": list(map(describe, model.signature.inputs)),
        "outputs": list(map(describe, model.signature.outputs)),
    }


def infer(
    model: Model, body: bytes, json_bytes: int | None, advance: Advance, episodes: Episodes | None
) -> Response:
    if json_bytes is not None and not 0 < json_bytes <= len(body):
        raise InputError(f"The header {JSON_LENGTH} is {json_bytes}, but must be from 1 to {len(body)}.")
    request = parse_object(body[:json_bytes], model)
    parameters = _parameters(request, "the request")
    is_sequence = bool(parameters.get("sequence_id") and model.signature.state_pairs)
    reply: dict[str, Any] = {"model_name": model.name, "model_version": VERSION}
    if (identity := request.get("id")) is not None:
        if not isinstance(identity, str):
            raise InputError(f'"id" must be a string, but is {brief(identity)}.')
        reply["id"] = identity
    usual = model.signature.step_outputs if is_sequence else model.signature.outputs
    wanted = _wanted_outputs(model, request, usual, parameters.get("binary_data_output") is True)
    inputs = _read_inputs(model, request, memoryview(body)[json_bytes or len(body) :])
    if not is_sequence:
        return _respond(reply, wanted, act_on_carried_state(model, inputs, advance))
    if episodes is None:
        raise InputError(
            "On Ray any replica may take the next step, so the server keeps no episode state and cannot "
            "follow a sequence_id. Pass each next_state_* output as the state_* input of the next step, "
            "or serve without Ray."
        )
    return _respond(reply, wanted, episodes.act(model, SequenceStep.from_parameters(parameters), inputs))


def _entries(request: dict[str, Any], key: str) -> list[dict[str, Any]]:
    entries = request.get(key)
    if entries is None:
        return []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f'"{key}" must be a list of objects, each with a name, but is {brief(entries)}.')
    return entries


def _parameters(owner: dict[str, Any], name: str) -> dict[str, Any]:
    parameters = owner.get("parameters")
    if parameters is None:
        return {}
    if not isinstance(parameters, dict):
        raise InputError(f"The parameters of {name} must be an object, but are {brief(parameters)}.")
    for extension in ("classification", "shared_memory_region"):
        if parameters.get(extension):
            raise InputError(f"{name} asks for {extension}, which this server does not offer.")
    return parameters


def _read_inputs(model: Model, request: dict[str, Any], binary: memoryview) -> Arrays:
    inputs: Arrays = {}
    for entry in _entries(request, "inputs"):
        spec = model.input_named(entry.get("name"))
        if spec.name in inputs:
            raise InputError(f"{spec.name} is given twice.")
        shape, size = _shape(spec, entry), _parameters(entry, spec.name).get("binary_data_size")
        if (size is None) == (entry.get("data") is None):
            raise InputError(f'{spec.name} needs either "data" or the parameter "binary_data_size".')
        if size is None:
            array = _from_json(spec, shape, entry["data"])
        else:
            array, binary = _from_binary(spec, shape, size, binary), binary[size:]
        inputs[spec.name] = array.reshape(len(array), *spec.shape)
    if binary:
        raise InputError(f"The body ends with {len(binary):,} bytes that belong to no input.")
    return inputs


def _shape(spec: TensorSpec, entry: dict[str, Any]) -> tuple[int, ...]:
    datatype, shape, expected = entry.get("datatype"), entry.get("shape"), _DATATYPES[spec.dtype]
    if datatype != expected:
        raise InputError(f"{spec.name} has the datatype {brief(datatype)}, expected {expected}.")
    row_shapes = (spec.shape, spec.shape or (1,))  # Triton spells a scalar [batch, 1]
    if not isinstance(shape, list) or set(map(type, shape)) != {int} or tuple(shape[1:]) not in row_shapes:
        raise InputError(f"{spec.name} has shape {brief(shape)}, expected {spec.shape_text}.")
    check_rows(spec.name, shape[0])
    return tuple(shape)


def _from_json(spec: TensorSpec, shape: tuple[int, ...], data: Any) -> np.ndarray:
    array = json_array(spec, data)
    if array.shape not in (shape, (math.prod(shape),)):
        raise InputError(
            f"{spec.name} declares shape {list(shape)}, but its data has shape {list(array.shape)}. "
            f"Give a list of {math.prod(shape)} values, flat or nested as declared."
        )
    return array.reshape(shape)


def _from_binary(spec: TensorSpec, shape: tuple[int, ...], size: Any, binary: memoryview) -> np.ndarray:
    dtype = np.dtype(_ON_THE_WIRE[spec.dtype])
    needed = math.prod(shape) * dtype.itemsize
    if type(size) is not int or size != needed or len(binary) < needed:
        raise InputError(
            f"{spec.name} of shape {list(shape)} takes {needed} bytes, but its binary_data_size is "
            f"{brief(size)}, and {len(binary)} are left after the {JSON_LENGTH} bytes of JSON."
        )
    return np.frombuffer(binary[:needed], dtype).reshape(shape).copy()  # the copy is aligned


def _wanted_outputs(
    model: Model, request: dict[str, Any], usual: tuple[TensorSpec, ...], all_binary: bool
) -> dict[TensorSpec, bool]:
    """Choose each output to send, and whether as bytes. A request that names none gets the `usual` ones."""
    specs, wanted = model.signature.outputs, {}
    for entry in _entries(request, "outputs"):
        spec = next((spec for spec in specs if spec.name == entry.get("name")), None)
        if spec is None:
            names = ", ".join(spec.name for spec in specs)
            raise InputError(f"{model.name} has no output {brief(entry.get('name'))}. Its outputs: {names}.")
        wanted[spec] = _parameters(entry, spec.name).get("binary_data", all_binary) is True
    return wanted or dict.fromkeys(usual, all_binary)


def _respond(reply: dict[str, Any], wanted: dict[TensorSpec, bool], outputs: Arrays) -> Response:
    entries, tails = [], []
    for spec, as_bytes in wanted.items():
        array = outputs[spec.name]
        entry: dict[str, Any] = {"name": spec.name, "datatype": _DATATYPES[spec.dtype], "shape": array.shape}
        if as_bytes:
            tails.append(array.astype(_ON_THE_WIRE[spec.dtype], copy=False).tobytes())
            entry["parameters"] = {"binary_data_size": len(tails[-1])}
        else:
            entry["data"] = array.ravel()
        entries.append(entry)
    head = to_json(reply | {"outputs": entries})
    if not tails:
        return Response(head, media_type="application/json")
    headers = {JSON_LENGTH: str(len(head))}
    return Response(b"".join([head, *tails]), headers=headers, media_type="application/octet-stream")
