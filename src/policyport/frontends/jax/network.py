"""Run a JAX step for the reference, and convert it for the graph, with noise inputs for its draws."""

import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
from jax.extend.core import jaxpr_as_fun

from policyport.contract.branches import Forcing, LoopLimit, Steering
from policyport.contract.errors import InputError, calling_user_code, first_line
from policyport.contract.noise import GivenNoise
from policyport.frontends import trees
from policyport.frontends.jax.branches import Branches, users_line
from policyport.frontends.onnx.network import OnnxNetwork
from policyport.frontends.onnx.reading import read_model
from policyport.frontends.patches import Patch, patched
from policyport.frontends.step import Noise, StepInput, StepOutput, TracedStep

_CONVERTED = "The converted function"
_CANNOT_TRACE = "It must work under jax.jit, and use only operations that jax2onnx converts."

# Gives the noise for the next draw, from its kind, which is a method of `Noise`, and its shape.
_NextNoise = Callable[[str, tuple[int, ...]], Any]


@dataclass(frozen=True)
class _Roles:
    observations: list[str]
    states: Mapping[str, str] = field(default_factory=dict)


class JaxNetwork:
    """`step` is given one row with no batch axis, as JAX's functions usually are, and a random key."""

    def __init__(self, step: Callable[[StepInput, Any], StepOutput], example: StepInput) -> None:
        self._step, self._key = step, jax.random.PRNGKey(0)
        self._draws: list[tuple[str, tuple[int, ...]]] = []
        self._compiled: dict[Any, tuple[Callable[..., Any], StepOutput]] = {}
        self._steering = Steering()
        self._has_randomness = self._is_random(example)

        def note(kind: str, shape: tuple[int, ...]) -> Any:
            self._draws.append((kind, shape))
            return _neutral(kind, shape)

        with self._drawing_from(note):
            if self._has_randomness and self._is_random(example):
                raise InputError(
                    "The function draws at random in a way that cannot become a noise input. Those that can "
                    "are jax.random.normal, uniform, gumbel, categorical and bernoulli, called by that name."
                )

    @property
    def draws(self) -> bool:
        return bool(self._draws)

    def run(self, inputs: StepInput) -> StepOutput:
        """Take one step on one row of numpy arrays. Without `inputs.sample`, each draw is its centre."""
        key = jax.random.PRNGKey(np.random.randint(2**31)) if inputs.sample else self._key
        with jax.default_matmul_precision("highest"):  # an accelerator would round its products
            if self._steering.noise and inputs.sample:
                with self._drawing_from(partial(_from_given, self._steering.noise)):
                    return trees.map_arrays(np.asarray, self._batched(inputs, key))
            arrays = list(trees.arrays(inputs).values())
            kind = inputs.sample, self._steering.forced, *((x.shape, x.dtype) for x in arrays)
            if kind not in self._compiled:
                self._compiled[kind] = self._compile(inputs, key)
            function, output = self._compiled[kind]
            results = map(np.asarray, function(*arrays, key))
            return trees.filled(output, dict(zip(trees.arrays(output), results, strict=True)))

    def _compile(self, inputs: StepInput, key: Any) -> tuple[Callable[..., Any], StepOutput]:
        """Compile the step, as JAX's users do. Also gives an output whose arrays are to be filled in."""
        outputs = []

        def step(*arrays: Any) -> list[Any]:
            given = trees.filled(inputs, dict(zip(trees.arrays(inputs), arrays, strict=False)))
            outputs.append(self._batched(given, arrays[-1]))
            return list(trees.arrays(outputs[-1]).values())

        with nullcontext() if inputs.sample else self._drawing_from(_neutral):
            program = jax.make_jaxpr(step)(*trees.arrays(inputs).values(), key)
        if self._steering.forced:
            program = Branches(program).forced(dict(self._steering.forced))
        return jax.jit(jaxpr_as_fun(program)), outputs[-1]

    def trace(
        self, inputs: StepInput, example: StepInput, noise: Noise | None, limit: LoopLimit
    ) -> TracedStep:
        tensors, output = trees.arrays(inputs), self.run(replace(example, sample=False))
        names = ["action"] if len(self._draws) == 1 else [f"action_{i}" for i in range(len(self._draws))]
        drawn = zip(names, self._draws, strict=True) if noise else ()
        feeds = [*tensors.values(), *(getattr(noise, kind)(name, shape) for name, (kind, shape) in drawn)]

        def step_of_row(*arrays: Any) -> list[Any]:
            rows = [x[0] for x in arrays]
            given, rest = dict(zip(tensors, rows, strict=False)), iter(rows[len(tensors) :])
            with self._drawing_from((lambda kind, shape: next(rest)) if noise else _neutral):
                results = trees.arrays(self._step(trees.filled(inputs, given), self._key)).values()
            return [jnp.asarray(x)[np.newaxis] for x in results]

        with patched(), calling_user_code("The function cannot be converted", _CANNOT_TRACE):
            specs = [jax.ShapeDtypeStruct((1, *x.shape), x.dtype) for x in feeds]
            # Traced first, so that jax2onnx meets JAX's primitives, not its own versions of layers.
            program = jax.make_jaxpr(step_of_row)(*specs)
            branches = Branches(program)
            model = read_model(_to_onnx(branches.tagged(), specs), _CONVERTED)
        given = dict(zip((str(x.name) for x in model.graph.inputs), feeds, strict=True))

        def step(run: Any, _: StepInput) -> StepOutput:
            results = run(given)
            pairs = zip(trees.arrays(output).items(), model.graph.outputs, strict=True)
            rows = {at: results[x.name].reshape(row.shape[1:]) for (at, row), x in pairs}
            return trees.filled(output, rows)

        roles = _Roles(list(given))
        converted = OnnxNetwork(
            model, step, roles, origin=_CONVERTED, observation_shape=None, sample=False, mark=branches.mark
        )
        forcing = Forcing(branches.sides.keys(), self._steering.taking)
        return replace(
            converted.trace(inputs, example, None, limit), forcing=forcing, drawing=self._steering.drawing
        )

    def _batched(self, inputs: StepInput, key: Any) -> StepOutput:
        output = self._step(trees.map_arrays(lambda x: jnp.asarray(x)[0], inputs), key)
        return trees.map_arrays(lambda x: jnp.asarray(x)[np.newaxis], output)

    def _drawing_from(self, noise: _NextNoise) -> AbstractContextManager[None]:
        return _replacing_draws(noise) if self._has_randomness else nullcontext()

    def _is_random(self, example: StepInput) -> bool:
        def act(arrays: list[Any], key: Any) -> Any:
            given = dict(zip(trees.arrays(example), arrays, strict=True))
            return list(trees.arrays(self._batched(trees.filled(example, given), key)).values())

        with calling_user_code("The function cannot be traced", _CANNOT_TRACE):
            return "random_" in str(jax.make_jaxpr(act)(list(trees.arrays(example).values()), self._key))


def _neutral(kind: str, shape: tuple[int, ...]) -> Any:
    return jnp.full(shape, 0.5 if kind == "uniform" else 0.0)


def _from_given(noise: GivenNoise, kind: str, shape: tuple[int, ...]) -> Any:
    if not (taken := noise.take(shape, kind)):
        return _neutral(kind, shape)
    return -jnp.log(-jnp.log(jnp.maximum(taken[1], 1e-30))) if kind == "gumbel" else jnp.asarray(taken[1])


@contextmanager
def _replacing_draws(noise: _NextNoise) -> Iterator[None]:
    """Serve each draw from `noise`. Keys then mean nothing, so deriving one is left out too."""

    def uniform(key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0, maxval: Any = 1) -> Any:
        return minval + (maxval - minval) * noise("uniform", tuple(shape))

    def categorical(key: Any, logits: Any, axis: int = -1, shape: Sequence[int] | None = None) -> Any:
        if shape is not None and math.prod(shape) * logits.shape[axis] != logits.size:  # several draws
            logits = jnp.broadcast_to(jnp.moveaxis(logits, axis, -1), (*shape, logits.shape[axis]))
            axis = -1
        best = jnp.argmax(logits + noise("gumbel", logits.shape), axis)
        return best if shape is None else best.reshape(shape)

    def bernoulli(key: Any, p: Any = 0.5, shape: Sequence[int] | None = None) -> Any:
        return noise("uniform", tuple(jnp.shape(p) if shape is None else shape)) < p

    replacements = {
        "normal": lambda key, shape=(), dtype=None: noise("normal", tuple(shape)),
        "gumbel": lambda key, shape=(), dtype=None: noise("gumbel", tuple(shape)),
        "uniform": uniform,
        "categorical": categorical,
        "bernoulli": bernoulli,
        "split": lambda key, num=2: [key] * num,
        "fold_in": lambda key, data: key,
    }
    # A compiled function would keep the draws that it was first traced with.
    with patched(*(Patch(jax.random, *pair) for pair in replacements.items())), jax.disable_jit():
        yield


def _to_onnx(program: Any, specs: Sequence[Any]) -> Any:
    try:
        return jax2onnx.to_onnx(jaxpr_as_fun(program), specs)
    except Exception as error:
        # The converter's errors do not hold the equation that it was working on, but its frames do.
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        equations: list[Any] = [
            x for frame in frames if hasattr(x := frame.f_locals.get("eqn"), "source_info")
        ]
        if not (line := next(filter(None, map(users_line, equations[::-1])), None)):
            raise
        raise InputError(
            f"The function uses {equations[-1].primitive.name}, which cannot be converted "
            f"({first_line(error)}), {line}\nWrite it in another way."
        ) from error
