"""How many rows the batched entry point takes at once."""

from __future__ import annotations

from policyport.graph.program import Node, Program
from policyport.targets.c.fusion import PRODUCTS

_TILES = (64, 24, 12, 6)  # 64 divides the usual batch sizes; pp_gemm is fastest on blocks of 6
_MAX_WORKSPACE_BYTES = 4 * 2**20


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
