"""Stand-ins for `torch.cond` and `torch.while_loop`.

PyTorch compiles each call of its own, which is slow, and fails once a dispatch mode has seen one. These run
as the plain Python that PyTorch defines them by. In a trace, `cond` is then an `if` like any other, and a
loop's body is traced once, between markers.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from policyport.frontends.patches import Patch, patched
from policyport.frontends.pytorch.branching import policys_frame
from policyport.graph.markers import DOMAIN

_is_in_loop: ContextVar[bool] = ContextVar("in a loop", default=False)
_numbers = itertools.count()


def plain_operators() -> AbstractContextManager[None]:
    operators = torch.ops.higher_order  # which an exported program calls directly
    return patched(
        Patch(torch, "cond", _cond),
        Patch(torch, "while_loop", while_loop),
        Patch(type(operators.cond), "__call__", lambda _, *args: _cond(*args)),
        Patch(type(operators.while_loop), "__call__", lambda _, *args: while_loop(*args)),
    )


def _cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
    if not (_is_in_loop.get() and torch.is_tensor(pred)):
        return (true_fn if pred else false_fn)(*operands)
    if not torch.compiler.is_exporting():
        return (true_fn if _holds(pred) else false_fn)(*operands)
    (then, structure), otherwise = (
        pytree.tree_flatten(true_fn(*operands)),
        pytree.tree_leaves(false_fn(*operands)),
    )
    return pytree.tree_unflatten(_marked("Choose", [pred, *then, *otherwise], then, name=_place()), structure)


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Any, others: Any = ()
) -> Any:
    carried, token = pytree.tree_map(torch.as_tensor, tuple(carried_inputs)), _is_in_loop.set(True)
    try:
        if not torch.compiler.is_exporting():
            while _holds(cond_fn(*carried, *others)):
                carried = tuple(body_fn(*carried, *others))
            return carried
        initial, structure = pytree.tree_flatten(carried)
        first = torch.as_tensor(cond_fn(*carried, *others))
        entered = _marked("Enter", initial, initial, loop=next(_numbers))
        results = tuple(body_fn(*pytree.tree_unflatten(entered, structure), *others))
        again = torch.as_tensor(cond_fn(*results, *others))
        inputs = [first, again, *entered, *pytree.tree_leaves(results)]
        return pytree.tree_unflatten(_marked("Leave", inputs, initial, name=_place()), structure)
    finally:
        _is_in_loop.reset(token)


def traced_loop(
    name: str, count: int, body: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], initial: torch.Tensor
) -> torch.Tensor:
    """Trace `count` times `x = body(iteration, x)` as one loop, where the iteration is a tensor of [1].

    This is only for the function of a network. Outside a trace the body runs once, which a rehearsal needs.
    """
    first = torch.zeros(1, dtype=torch.int32)
    if not torch.compiler.is_exporting():
        return body(first, initial)
    entered = _marked("Enter", [first, initial], [first, initial], loop=next(_numbers))
    return _marked("Repeat", [*entered, body(*entered)], [initial], count=count, name=name)[0]


def _holds(condition: Any) -> bool:
    """Read a condition out of sight of the search for ways, since a trace will not branch on it."""
    with torch._C.DisableTorchFunction():
        return bool(condition)


def _place() -> str:
    frame = policys_frame()
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _marked(
    op_type: str, inputs: Sequence[Any], like: Sequence[torch.Tensor], **attributes: Any
) -> list[torch.Tensor]:
    dtypes, shapes = [x.dtype for x in like], [list(x.shape) for x in like]
    name = f"{DOMAIN}::{op_type}"
    return list(
        torch.onnx.ops.symbolic_multi_out(name, inputs, attributes, dtypes=dtypes, shapes=shapes, version=1)
    )
