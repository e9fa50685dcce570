"""Choosing the tile of rows that a batch is cut into."""

from policyport.graph.program import PRODUCTS, Program, multiplications

_TILES = (64, 24, 12, 6)  # 64 divides the usual batch sizes; pp_gemm is fastest on blocks of 6
_MAX_WORKSPACE_BYTES = 4 * 2**20


def tile_rows(one_row: Program, workspace_bytes: int) -> int | None:
    """None where a tile gains little: convolutions and attention fill the matrix kernel with a single row."""
    products = [node for node in one_row.nodes if node.op in PRODUCTS]
    lone = [node for node in products if node.output.size == node.output.shape[-1]]
    if 4 * sum(map(multiplications, lone)) <= sum(map(multiplications, products)):
        return None
    row_bytes = workspace_bytes + sum(x.size * x.dtype.itemsize for x in one_row.inputs.values())
    return next((tile for tile in _TILES if tile * row_bytes <= _MAX_WORKSPACE_BYTES), None)
