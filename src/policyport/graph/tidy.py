"""Cleaning up a captured graph without changing any value that it computes."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer

from policyport.contract.errors import InputError
from policyport.graph.builder import name_inputs_and_outputs
from policyport.graph.origins import layer_of, line_of, strip_origins

RANDOM_OPS = (
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli",
)  # fmt: skip


def tidy(model: ir.Model, variables: Collection[str] = ()) -> ir.Model:
    """Fold constants and drop what is unused, in place.

    The initializers named in `variables` are to be trained, so nothing is folded from them.
    onnxscript's rewrite rules stay out of it: they match constants approximately, and take x + 1e-8 for x.
    """
    io_names = [str(value.name) for value in (*model.graph.inputs, *model.graph.outputs)]
    common.InlinePass()(model)
    common.RemoveUnusedNodesPass()(model)
    # An initializer that is also an input is only a default, which no pass takes for a constant.
    defaults = [weight for name, weight in model.graph.initializers.items() if name in variables]
    model.graph.inputs.extend(defaults)
    for _ in range(2):  # what the first round folds gives shapes to the second
        optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_unless_random)
        common.RemoveUnusedNodesPass()(model)
    for _ in defaults:
        model.graph.inputs.pop()
    keep_argmax_axes(model)
    ir.passes.Sequential(
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.IdentityEliminationPass(),
        common.CommonSubexpressionEliminationPass(),
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedFunctionsPass(),
        common.RemoveUnusedOpsetsPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)
    name_inputs_and_outputs(model, io_names)
    strip_origins(model, variables)
    return model


def keep_argmax_axes(model: ir.Model) -> None:
    """Have a Squeeze drop the axis of each ArgMax and ArgMin. OpenCV 4 gives the scores for one that does."""
    for node in list(model.graph.all_nodes()):
        if node.op_type in ("ArgMax", "ArgMin") and not node.attributes.get_int("keepdims", 1):
            axes = ir.node(
                "Constant", [], {"value": ir.tensor(np.array([node.attributes.get_int("axis", 0)], np.int64))}
            )
            kept = ir.node(
                node.op_type,
                node.inputs,
                {**node.attributes, "keepdims": 1},
                metadata_props=dict(node.metadata_props),
            )
            squeeze = ir.node("Squeeze", [*kept.outputs, *axes.outputs])
            assert node.graph is not None
            ir.convenience.replace_nodes_and_values(
                node.graph, node, [node], [axes, kept, squeeze], node.outputs, squeeze.outputs
            )


def first_outputs(model: ir.Model, count: int) -> ir.Model:
    """Return a copy that computes only the first `count` outputs."""
    copy = model.clone()
    while len(copy.graph.outputs) > count:
        copy.graph.outputs.pop()
    common.RemoveUnusedNodesPass()(copy)
    return copy


def check_exportable(model: ir.Model, has_noise_inputs: bool = False) -> None:
    """Refuse a graph that is not a pure function of sound weights."""
    if dropping := sorted({layer_of(node) for node in model.graph.all_nodes() if _drops_at_random(node)}):
        raise InputError(
            f"The policy applies dropout while acting, in: {', '.join(dropping)}. Call it with "
            "training=False, or with training=self.training."
        )
    if draws := [node for node in model.graph.all_nodes() if node.op_type in RANDOM_OPS]:
        random = sorted(set(map(layer_of, draws)))
        lines = "".join(dict.fromkeys(f"\n  {line}" for line in map(line_of, draws) if line))
        fix = (
            "No noise input can stand for this kind of draw. Draw from a Normal or a Categorical"
            if has_noise_inputs
            else "Pass --sample, which turns the draws into noise inputs"
        )
        raise InputError(
            f"The policy draws random numbers while acting, in: {', '.join(random)}. No exported file may. "
            f"{fix}, or return the mean or the argmax.{lines}"
        )
    if broken := [name for name, weight in model.graph.initializers.items() if _holds_nan(weight)]:
        raise InputError(
            f"The weights hold NaN, in: {', '.join(broken[:8])}. Training has probably diverged: "
            "export an earlier checkpoint."
        )


def _drops_at_random(node: ir.Node) -> bool:
    """Return whether `node` is a Dropout whose ratio and training mode are both set."""
    settings = [x.const_value if x else None for x in node.inputs[1:]] if node.op_type == "Dropout" else []
    return len(settings) == 2 and all(x is not None and bool(x.numpy().all()) for x in settings)


def _holds_nan(weight: ir.Value) -> bool:
    array = np.empty(0) if weight.const_value is None else weight.const_value.numpy()
    # A lone NaN is a constant that a formula compares with or selects, and verification judges those.
    return array.dtype.kind == "f" and array.ndim > 0 and bool(np.isnan(array).any())


def _unless_random(node: ir.Node) -> bool | None:
    return False if node.op_type in RANDOM_OPS else None
