"""TensorFlow Serving's REST API: status, metadata and predict."""

from collections.abc import Iterable
from typing import Any

from starlette.responses import Response

from policyport.contract.errors import InputError
from policyport.contract.signature import TensorSpec
from policyport.serving.bodies import json_array, parse_object, to_json
from policyport.serving.issued_states import Advance, act_on_carried_state
from policyport.serving.model import VERSION, Model, brief, check_rows

SIGNATURE = "serving_default"
STATUS = {
    "model_version_status": [
        {"version": VERSION, "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    ]
}

_DTYPES = {"float32": "DT_FLOAT", "int32": "DT_INT32", "uint8": "DT_UINT8", "bool": "DT_BOOL"}


def metadata(model: Model) -> dict[str, Any]:
    definition = {
        "inputs": _tensor_infos(model.signature.inputs),
        "outputs": _tensor_infos(model.signature.outputs),
        "method_name": "tensorflow/serving/predict",
    }
    return {
        "model_spec": {"name": model.name, "signature_name": "", "version": VERSION},
        "metadata": {"signature_def": {"signature_def": {SIGNATURE: definition}}},
    }


def _tensor_infos(specs: Iterable[TensorSpec]) -> dict[str, Any]:
    infos = {}
    for spec in specs:
        shape = {
            "dim": [{"size": str(size), "name": ""} for size in (-1, *spec.shape)],
            "unknown_rank": False,
        }
        infos[spec.name] = {"dtype": _DTYPES[spec.dtype], "tensor_shape": shape, "name": f"{spec.name}:0"}
    return infos


def predict(model: Model, body: bytes, advance: Advance) -> Response:
    request = parse_object(body, model)
    if request.get("signature_name") not in (None, "", SIGNATURE):
        raise InputError(f"There is no signature {brief(request['signature_name'])}, only {SIGNATURE}.")
    by_row = "instances" in request
    if by_row == ("inputs" in request):
        raise InputError('The request needs either "instances" or "inputs", and not both.')
    given = _columns(request["instances"]) if by_row else request["inputs"]
    named = given if isinstance(given, dict) else {_only_input(model): given}
    inputs = {name: json_array(model.input_named(name), value) for name, value in named.items()}
    outputs = act_on_carried_state(model, inputs, advance)
    result: Any = outputs
    if len(outputs) == 1:
        (result,) = outputs.values()
    elif by_row:
        result = [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
    return Response(to_json({"predictions" if by_row else "outputs": result}), media_type="application/json")


def _only_input(model: Model) -> str:
    names = [spec.name for spec in model.needed()]
    if len(names) > 1:
        raise InputError(f"{model.name} has several inputs, so name them in an object: {', '.join(names)}.")
    return names[0]


def _columns(instances: Any) -> Any:
    """Turn the row format into the columnar one."""
    if not isinstance(instances, list):
        raise InputError(f'"instances" must be a list with one entry per row, but is {brief(instances)}.')
    check_rows('"instances"', len(instances))
    first = instances[0]
    if not isinstance(first, dict):
        return instances
    for row, instance in enumerate(instances):
        if not isinstance(instance, dict) or instance.keys() != first.keys():
            odd = sorted(first.keys() ^ (instance.keys() if isinstance(instance, dict) else set()))
            raise InputError(f"Every instance needs the same inputs, but 0 and {row} differ in {brief(odd)}.")
    return {name: [instance[name] for instance in instances] for name in first}
