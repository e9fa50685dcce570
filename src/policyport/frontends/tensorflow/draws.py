"""Take the random ops out of a traced policy: for its greedy action, or to feed them from noise inputs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from policyport.contract.errors import InputError
from policyport.contract.noise import NEUTRAL_GUMBEL
from policyport.frontends.step import Noise
from policyport.frontends.tensorflow.patterns import AFFINE, REARRANGING, varying_input
from policyport.frontends.tensorflow.values import SELECTS, Value, op, placeholder, substitute, users_within
from policyport.graph import stages
from policyport.graph.builder import Tensor

Key = TypeVar("Key")
Changes = dict[Value, Value]
# Each comparison, and its form in which a draw of 1 never explores, even with an epsilon of 1.
_TESTS = {"Greater": "GreaterEqual", "GreaterEqual": "GreaterEqual", "Less": "Less", "LessEqual": "Less"}


class Draws(Generic[Key]):
    """A graph's outputs without random ops: they sample from `noise`, or are greedy without it."""

    def __init__(self, outputs: Mapping[Key, Value], batches: tuple[int, ...], noise: Noise | None) -> None:
        self.outputs = dict(outputs)
        self.noise_inputs: dict[Value, Tensor] = {}
        self.kinds: list[str] = []
        self._batches, self._noise = batches, noise
        self._exploring: set[object] = set()  # the nodes that only exploration needs
        self._rng = np.random.default_rng(0)
        while True:
            self._users = users_within(self.outputs.values())
            # The last comes first: an earlier draw may be no more than its seed.
            draws = [value for value in self._users if value.is_draw and self._is_drawn_from(value)]
            if not draws:
                return
            draw = next(filter(self._exploration, draws), draws[0])
            self.outputs = substitute(self.outputs, self._replace(draw))

    @property
    def description(self) -> str:
        return "; ".join(dict.fromkeys(self.kinds))

    def _is_drawn_from(self, draw: Value) -> bool:
        """Tell whether `draw` is used as noise, rather than as the seed of another."""
        # The first input of a Multinomial is its logits.
        seeds = (x.inputs[1:] if "Multinomial" in x.op else x.inputs for x in self._users if x.is_draw)
        return not any(draw in seed.origins for inputs in seeds for seed in inputs)

    def _replace(self, draw: Value) -> Changes:
        assert draw.node is not None
        kind = draw.op.removeprefix("Stateless").removesuffix("V2")
        handler = _HANDLERS.get(kind)
        changes = handler(self, draw) if handler and "dropout" not in draw.node.name.lower() else None
        if changes is None:
            raise InputError(
                f"The policy draws random numbers in {draw.node.name} ({draw.op}), in a way that has no "
                "greedy action. Save a policy that is categorical, Gaussian, Bernoulli or epsilon-greedy, "
                "or wrap this one in a GreedyPolicy; call dropout with training=False."
            )
        return changes

    def _exploration(self, draw: Value) -> tuple[Value, frozenset[Value]] | None:
        """Find the test of `draw` against epsilon that chooses a random action, and that action's draws."""
        for test in self._users[self._end_of_chain(draw)] if "Uniform" in draw.op else ():
            choices = [user for user in self._users[test] if user.op in SELECTS and user.inputs[0] is test]
            if test.op in _TESTS and not test.inputs[1].origins and choices:
                greedy, random = (1, 2) if test.op.startswith("Greater") else (2, 1)
                own = (x for c in choices for x in c.inputs[random].origins - c.inputs[greedy].origins)
                draws = frozenset(x for x in own if x.is_draw)
                return (test, draws) if draws else None
        return None

    def _uniform(self, draw: Value) -> Changes | None:
        if exploration := self._exploration(draw):
            test, draws = exploration
            drawn, epsilon = test.inputs
            self.kinds.append(f"epsilon-greedy, with epsilon {epsilon.sample.max():g}")
            self._exploring |= {x.node for x in draws}
            noise = substitute({0: drawn}, self._elementwise(draw, "explore", "uniform", 1.0))[0]
            return {test: op(_TESTS[test.op], noise, epsilon)}
        if draw.node in self._exploring:
            return self._elementwise(draw, "choice", "uniform", 0.5)
        uses = self._users[self._end_of_chain(draw)]
        if uses and all(use.op == "Log" for use in uses):
            self.kinds.append("Gumbel")
            return self._elementwise(draw, "action", "uniform", NEUTRAL_GUMBEL)
        if uses and all(use.op in _TESTS and _is_observed(use) for use in uses):
            self.kinds.append("Bernoulli")
            return self._elementwise(draw, "action", "uniform", 0.5)
        return None

    def _normal(self, draw: Value) -> Changes | None:
        self.kinds.append("Gaussian")
        return self._elementwise(draw, "action", "normal", 0.0)

    def _integer(self, draw: Value) -> Changes | None:
        if not self._noise or draw.node not in self._exploring:
            return None
        low, high = (int(bound.sample) for bound in draw.inputs[-2:])
        shape = draw.sample.shape[1:]
        choice = self._noise.uniform("choice", (*shape, high - low))
        return {draw: self._input(stages.argmax(choice) + low, draw)}

    def _categorical(self, draw: Value) -> Changes | None:
        logits, count = draw.inputs[:2]
        explores = draw.node in self._exploring
        groups, remainder = divmod(len(logits.sample), self._batches[-1])
        if count.sample != 1 or remainder or not (explores or _is_observed(logits)):
            return None
        if not explores:
            self.kinds.append("categorical")
        if self._noise:
            choices = logits.sample.shape[1]
            shape = (groups, choices) if groups > 1 else (choices,)
            noise = self._input(self._noise.gumbel("choice" if explores else "action", shape), logits)
            logits = op("AddV2", logits, op("Reshape", noise, logits.constant([-1, choices], np.int32)))
        last = logits.constant(1, np.int32)
        return {draw: op("ExpandDims", op("ArgMax", logits, last, output_type=draw.dtype), last)}

    def _elementwise(self, draw: Value, name: str, kind: str, neutral: float) -> Changes:
        """Feed in noise where the draw has been laid out and scaled, since TFP draws it as [event, batch]."""
        if not self._noise:
            return {draw: draw.filled(neutral)}
        end = self._end_of_chain(draw)
        offset, at_one = (substitute({0: end}, {draw: draw.filled(x)})[0].sample for x in (0, 1))
        scale, axis = at_one - offset, self._batch_axis(end)
        if axis is not None:
            row_shape = end.sample.shape[axis + 1 :]
            offset, scale = (np.take(x, 0, axis).reshape(row_shape) for x in (offset, scale))
        make = self._noise.normal if kind == "normal" else partial(self._noise.uniform, neutral=neutral)
        noise = make(name, offset.shape)
        noise = noise if (scale == 1).all() else noise * scale
        value = self._input(noise + offset if offset.any() else noise, draw)
        for _ in range(axis or 0):
            value = op("ExpandDims", value, value.constant(0, np.int32))
        return {end: value}

    def _end_of_chain(self, draw: Value) -> Value:
        """Find the last value that is still `draw`, rearranged, scaled and shifted."""
        value = draw
        while len(users := self._users[value]) == 1 and varying_input(users[0], (*REARRANGING, *AFFINE)):
            divides = users[0].op == "RealDiv" and users[0].inputs[1] is value
            if divides or users[0].sample.size != draw.sample.size or users[0].dtype.kind != "f":
                break
            value = users[0]
        return value

    def _batch_axis(self, value: Value) -> int | None:
        """Find the batch axis, after any axes of length 1. Noise that is drawn once for all rows has none."""
        for axis, lengths in enumerate(zip(*value.shapes, strict=True)):
            if lengths == self._batches and (len(lengths) > 1 or self._meets_rows_at(value, axis)):
                return axis
            if set(lengths) != {1}:
                break
        return None

    def _meets_rows_at(self, value: Value, axis: int) -> bool:
        """Tell the batch axis by what the noise is combined with, since one batch size leaves it open."""
        others = [x for user in self._users[value] for x in user.inputs if x is not value and x.origins]
        return not others or value.sample.ndim - axis == others[0].sample.ndim

    def _input(self, noise: Tensor, like: Value) -> Value:
        samples = (self._rng.random((rows, *noise.shape)).astype(like.dtype) for rows in self._batches)
        value = placeholder("noise", samples)
        self.noise_inputs[value] = noise
        return value


def _is_observed(value: Value) -> bool:
    """Tell whether `value` depends on an input. A policy that ignores its inputs has no best action."""
    return any(not origin.is_draw for origin in value.origins)


_HANDLERS: dict[str, Callable[[Draws, Value], Changes | None]] = {
    "RandomUniform": Draws._uniform,
    "RandomUniformInt": Draws._integer,
    "RandomStandardNormal": Draws._normal,
    "RandomNormal": Draws._normal,
    "Multinomial": Draws._categorical,
}
