"""Name the true cause for a policy that is already quantised, or was trained for that.

PyTorch's exporter takes neither, and its errors blame other things.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch

from policyport.contract.errors import InputError
from policyport.environments.classes import kinds
from policyport.graph.quantised import QUANTISED, is_quantised_op

_TRAINED_FOR_IT = (
    "The policy was trained for being quantised, and still rounds or observes its values (fake "
    "quantisation). Turn that off with policy.apply(torch.ao.quantization.disable_fake_quant) and "
    "policy.apply(torch.ao.quantization.disable_observer), and pass that module, not a script of it. Add "
    "--precision int8 to have it quantised and checked."
)
_BEING_CALIBRATED = (
    "The policy is prepared for being quantised, and its observers still record its values. Pass it as it "
    "was before `prepare`, and add --precision int8 to have it quantised and checked."
)


class QuantisedError(InputError):
    """The policy acts through quantised layers, or through ones that imitate them."""


def guard_quantised_layers(module: torch.nn.Module) -> None:
    """Refuse a private copy with quantised layers, and make those that imitate them refuse to run.

    The exporter fails on a quantised layer even if acting never calls it.
    """
    for name, layer in module.named_modules():
        if _is_quantised(layer):
            raise QuantisedError(f"{QUANTISED} Its first quantised layer is {name or 'the module itself'}.")
        if "FakeQuantizeBase" in kinds(layer):
            is_on = layer.fake_quant_enabled or layer.observer_enabled
            # One that is off would still branch on those flags, which are tensors.
            vars(layer)["forward"] = partial(_refuse, _TRAINED_FOR_IT) if is_on else _unchanged
        elif "ObserverBase" in kinds(layer) and not kinds(layer) & {"PlaceholderObserver", "NoopObserver"}:
            vars(layer)["forward"] = partial(_refuse, _BEING_CALIBRATED)


def refuse_quantised_graphs(module: torch.nn.Module) -> None:
    """Refuse quantised ops that stand in a graph of torch.fx as functions, and so in no layer."""
    graphs = (
        part.graph for part in module.modules() if isinstance(getattr(part, "graph", None), torch.fx.Graph)
    )
    refuse_quantised_ops(
        str(node.target) for graph in graphs for node in graph.nodes if node.op == "call_function"
    )


def refuse_quantised_script(script: torch.jit.ScriptModule) -> None:
    def ops(block: Any) -> Iterable[str]:
        for node in block.nodes():
            yield node.kind()
            for inner in node.blocks():
                yield from ops(inner)

    if script._c._has_method("forward"):
        refuse_quantised_ops(ops(script.inlined_graph))


def refuse_quantised_ops(names: Iterable[str]) -> None:
    if found := list(filter(is_quantised_op, names)):
        is_fake = any("fake_quant" in name or "_fq_" in name for name in found)
        raise QuantisedError(_TRAINED_FOR_IT if is_fake else QUANTISED)


def refuse_quantised_weights(weights: Mapping[Any, Any]) -> None:
    for name, value in weights.items():
        if "_packed_params" in str(name) or (torch.is_tensor(value) and value.is_quantized):
            raise QuantisedError(QUANTISED)


def _is_quantised(layer: torch.nn.Module) -> bool:
    if kinds(layer) & {"FloatFunctional", "FXFloatFunctional"}:  # which live in the same package
        return False
    homes = (base.__module__.split(".") for base in type(layer).__mro__)
    return any(home[0] == "torch" and "quantized" in home for home in homes)


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


def _refuse(problem: str, *_: Any, **__: Any) -> None:
    raise QuantisedError(problem)
