"""The files of Unity's ML-Agents, whose outputs changed with each version of its model API.

Up to version 2, a discrete output holds each branch's log-probabilities, from which Unity draws. A continuous
one is a draw, whose noise the TensorFlow trainer takes as the input `epsilon`. In version 3 both are draws,
and later releases add `deterministic_` twins.
"""

from dataclasses import dataclass

import numpy as np

from policyport.contract.errors import InputError, as_input_error
from policyport.frontends.onnx.editing import constant_outputs, draw_choices, draw_inside, joined_widths
from policyport.frontends.onnx.reading import Model
from policyport.frontends.onnx.wiring import Wiring
from policyport.sources.base import Options

_KINDS = ("continuous", "discrete")
_OLD_ACTION, _OLD_KIND = "action", "is_continuous_control"
_FIRST_WITH_INDICES = 3


@dataclass(frozen=True)
class MlAgents:
    action: str | dict[str, str]  # the output that is the action, or for a hybrid one each part's
    discrete: str | None = None  # the output that holds a choice for each branch
    branches: tuple[int, ...] = ()  # how many choices each has, where the file shows that


def read_ml_agents(model: Model, options: Options, origin: str) -> MlAgents | None:
    """Recognise a file of ML-Agents, and add to `model` what Unity does around it. Others give None."""
    wiring = Wiring(model)
    outputs = {kind: name for kind in _KINDS if (name := _output(kind, wiring, options.request.sample))}
    if not outputs and not {_OLD_ACTION, _OLD_KIND} <= wiring.outputs.keys():
        return None
    if "prev_action" in wiring.inputs:
        fix = "Train it again with PyTorch."
        raise InputError(f"{origin} is a recurrent model of ML-Agents' TensorFlow trainer. {fix}")
    with as_input_error(f"{origin} is not a valid ML-Agents model", "Export it again."):
        constants = constant_outputs(model, sorted(wiring.constant - wiring.random))
        outputs = outputs or {"continuous" if constants[_OLD_KIND].item() else "discrete": _OLD_ACTION}
        if "epsilon" in wiring.inputs:
            draw_inside(model, "epsilon", beside=next(name for name in wiring.inputs if name != "epsilon"))
        if (discrete := outputs.get("discrete")) is None:
            return MlAgents(outputs["continuous"])
        branches = tuple(map(int, np.ravel(constants.get("discrete_action_output_shape", ()))))
        version = np.ravel(constants.get("version_number", _FIRST_WITH_INDICES))[0]
        has_scores = version < _FIRST_WITH_INDICES and wiring.is_float(discrete)
        if has_scores:
            discrete, branches = _whole_scores(model, wiring, discrete, sum(branches))
            if options.request.head == "argmax" and len(outputs) == len(branches) == 1:
                return MlAgents(discrete)  # which chooses just as well
        if options.request.head:
            fix = "Leave out --head."
            raise InputError(f"{origin} is from ML-Agents, whose discrete actions are read as such. {fix}")
        if has_scores:
            draw_choices(model, discrete, branches)
        action = outputs | {"discrete": discrete} if len(outputs) > 1 else discrete
        return MlAgents(action, discrete, branches)


def _output(kind: str, wiring: Wiring, sample: bool) -> str | None:
    names = (f"{kind}_actions", f"deterministic_{kind}_actions")
    return next((name for name in (names if sample else names[::-1]) if name in wiring.outputs), None)


def _whole_scores(model: Model, wiring: Wiring, name: str, size: int) -> tuple[str, tuple[int, ...]]:
    """Find the output that has every branch. In some files of version 2, only the older one does."""
    for output in (name, _OLD_ACTION):
        if output in wiring.outputs and size in (0, sum(branches := joined_widths(model, output))):
            return output, branches
    raise ValueError(f"it states {size} choices, and no output holds as many scores")
