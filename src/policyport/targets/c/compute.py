"""From a program's nodes to C statements."""

from collections.abc import Callable, Sequence

from policyport.graph.primitives import FLOAT, PRIMITIVES
from policyport.graph.program import PRODUCTS, Program, Value
from policyport.graph.weights import Int8Weights
from policyport.targets.c import elementwise, int8_products, layout, products, reductions
from policyport.targets.c.body import Body
from policyport.targets.c.fusion import Group, fuse
from policyport.targets.c.views import View

_FIRST_CACHE_BYTES = 32 * 1024

EMITTERS: dict[str, Callable[[Body, Group], View]] = {
    **{op: elementwise.emit for op, primitive in PRIMITIVES.items() if primitive.elementwise},
    "reshape": layout.reshape,
    "transpose": layout.transpose,
    "broadcast_to": layout.broadcast_to,
    "slice": layout.slice_,
    "concat": layout.concat,
    "pad": layout.pad,
    "gather": layout.gather,
    "reduce_sum": reductions.reduce,
    "reduce_max": reductions.reduce,
    "argmax": reductions.argmax,
    "softmax": reductions.softmax,
    "max_pool": reductions.pool,
    "avg_pool": reductions.pool,
    "matmul": products.matmul,
    "conv2d": products.conv2d,
}
_INT8_EMITTERS = {"matmul": int8_products.matmul, "conv2d": int8_products.conv2d}


def compute(body: Body, program: Program, kept: Sequence[Value] = ()) -> dict[str, View]:
    """Write the statements of `program`, whose inputs `body` has views of, and say where its outputs lie.

    `body` also gets a view of each value in `kept`, which might otherwise live only in registers.
    """
    weights = sum(node.inputs[1].size for node in program.nodes if node.op in PRODUCTS)
    body.streams_weights = weights * FLOAT.itemsize > _FIRST_CACHE_BYTES
    for group in fuse(program, kept):
        emitters = _INT8_EMITTERS if isinstance(group.first.inputs[-1], Int8Weights) else EMITTERS
        body.views[group.output] = emitters[group.first.op](body, group)
    return {name: body.view(value) for name, value in program.outputs.items()}
