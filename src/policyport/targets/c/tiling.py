"""The programs behind the entry points: for one row, and for the tile of rows that a batch is cut into."""

from policyport.graph import ops
from policyport.graph.program import Node, Program, Value
from policyport.graph.rows import repeat_rows
from policyport.graph.simplify import simplify
from policyport.targets.base import PolicyGraph
from policyport.targets.c.fusion import PRODUCTS

_TILES = (64, 24, 12, 6)  # 64 divides the usual batch sizes; pp_gemm is fastest on blocks of 6
_MAX_WORKSPACE_BYTES = 4 * 2**20


def one_row_program(policy: PolicyGraph) -> Program:
    """A graph that works only for some larger batch gets copies of the row."""
    program = policy.program(policy.fixed_batch or 1)
    if (policy.fixed_batch or 1) == 1:
        return program
    rows = {name: Value((1, *x.shape[1:]), x.dtype, name=name) for name, x in program.inputs.items()}
    outputs = program.call({x: ops.broadcast_to(rows[name], x.shape) for name, x in program.inputs.items()})
    return Program(rows, {name: ops.slice_axis(y, 0, 0, 1) for name, y in outputs.items()})


def tile_program(policy: PolicyGraph, one_row: Program, tile: int) -> Program:
    return simplify(repeat_rows(one_row, tile)) if policy.fixed_batch else policy.program(tile)


def tile_rows(one_row: Program, workspace_bytes: int) -> int | None:
    """None where a tile gains little: convolutions and attention fill the matrix kernel with a single row."""
    products = [node for node in one_row.nodes if node.op in PRODUCTS]
    lone = [node for node in products if node.output.size == node.output.shape[-1]]
    if 4 * sum(map(_multiplications, lone)) <= sum(map(_multiplications, products)):
        return None
    row_bytes = workspace_bytes + sum(x.size * x.dtype.itemsize for x in one_row.inputs.values())
    return next((tile for tile in _TILES if tile * row_bytes <= _MAX_WORKSPACE_BYTES), None)


def _multiplications(product: Node) -> int:
    b = product.inputs[1]
    return product.output.size * (b.shape[-2] if product.op == "matmul" else b.size // b.shape[0])
