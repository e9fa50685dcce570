"""Following each way through numpy code that branches on values, and joining the ways into one graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from policyport.frontends.numpy.array import Traced, UntraceableError
from policyport.frontends.patches import Patch, patched
from policyport.frontends.purity.values import contents
from policyport.frontends.ways import MOST_WAYS
from policyport.graph.builder import Tensor, op

Results = dict[Any, Tensor]


class Expressions:
    """Tells whether two tensors are computed alike, and from which of the graph's inputs."""

    def __init__(self) -> None:
        self._known: dict[ir.Value | None, tuple[int, frozenset[str]]] = {None: (0, frozenset())}

    def fingerprint(self, tensor: Tensor) -> int:
        return self._of(tensor.value)[0]

    def inputs_of(self, tensor: Tensor) -> frozenset[str]:
        """Name the inputs whose values can change `tensor`."""
        return self._of(tensor.value)[1]

    def select(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        """Choose by row, unless there is nothing to choose between."""
        is_same = self.fingerprint(chosen) == self.fingerprint(other)
        return chosen if is_same else select(condition, chosen, other)

    def _of(self, wanted: ir.Value) -> tuple[int, frozenset[str]]:
        known, pending = self._known, [wanted]
        while pending:
            value = pending.pop()
            if (node := value.producer()) is None:
                is_input = value.const_value is None
                content = value.name if is_input else (contents(value.const_value.numpy()), value.dtype)  # type: ignore[union-attr]
                known[value] = hash(content), frozenset([str(value.name)] if is_input else [])
            elif node.op_type == "Shape":  # only the number of rows is ever taken, which is no value
                known[value] = 1, frozenset()
            elif missing := [x for x in node.inputs if x is not None and x not in known]:
                pending += [value, *missing]
            else:
                prints, inputs = zip(*(known[x] for x in node.inputs), strict=True)
                known[value] = (
                    hash((node.op_type, repr(dict(node.attributes)), prints)),
                    frozenset().union(*inputs),
                )
        return known[wanted]


def select(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    held = (
        np.float32 if chosen.dtype == np.float32 else np.int32
    )  # not every engine selects booleans or bytes
    condition = condition.reshape((1,) * len(chosen.shape))
    return op("Where", condition, chosen.astype(held), other.astype(held)).astype(chosen.dtype)


def all_ways(trace: Callable[[], Results], expressions: Expressions) -> Results:
    """Call `trace` once for each way through its branches. A result that some ways lack is another way's.

    A way that ends in the code's own `assert` or `raise` gives no action, and is left out.

    Raises:
        UntraceableError: There are too many ways, or none gives a result.
    """
    refusals: list[UntraceableError] = []
    count = 0

    def follow(decided: Sequence[bool]) -> Results | None:
        nonlocal count
        if (count := count + 1) > MOST_WAYS:
            raise UntraceableError(f"it branches on values in more than {MOST_WAYS} ways")
        decisions, results = _Decisions(decided, expressions), None
        try:
            with patched(Patch(Traced, "__bool__", lambda array: decisions.take(array))):
                results = trace()
        except UntraceableError as error:
            if not error.is_on_purpose:
                raise
            refusals.append(error)
        for depth in reversed(range(len(decided), len(decisions.conditions))):
            other = follow([*decisions.taken[:depth], False])
            if results and other:
                both = [key for key in results if key in other]
                condition = decisions.conditions[depth]
                results = (
                    other | results | {x: expressions.select(condition, results[x], other[x]) for x in both}
                )
            results = results or other
        return results

    if (results := follow([])) is None:
        raise refusals[0]
    return results


class _Decisions:
    """Answers the branches of one way: first as `decided`, and then with yes."""

    def __init__(self, decided: Sequence[bool], expressions: Expressions) -> None:
        self.taken, self.conditions, self._expressions = list(decided), list[Tensor](), expressions

    def take(self, array: Traced) -> bool:
        if array.size != 1:
            raise UntraceableError("it branches on an array of several values")
        condition = array.astype(bool).tensor.reshape(())
        met = [self._expressions.fingerprint(x) for x in (*self.conditions, condition)]
        if (place := met.index(met[-1])) == len(self.conditions):
            if place > MOST_WAYS:
                raise UntraceableError("it loops for as long as a value says")
            self.conditions.append(condition)
            self.taken += [True] if place == len(self.taken) else []
        return self.taken[place]
