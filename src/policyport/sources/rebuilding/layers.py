"""Layers, built from the tensors that a checkpoint holds for them."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from policyport.contract.errors import InputError
from policyport.contract.reference import InputStatistics
from policyport.sources.rebuilding.tensors import SavedTensors

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "elu": nn.ELU,
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "silu": nn.SiLU,
    "selu": nn.SELU,
    "celu": nn.CELU,
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, "tanh"),
    "leaky_relu": nn.LeakyReLU,
    "mish": nn.Mish,
    "relu6": nn.ReLU6,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
    "softmax": partial(nn.Softmax, 1),
    "hard_tanh": nn.Hardtanh,
    "hard_sigmoid": nn.Hardsigmoid,
    "hard_swish": nn.Hardswish,
    "log_sigmoid": nn.LogSigmoid,
    "identity": nn.Identity,
}
_SPELLINGS = {name.replace("_", ""): name for name in ACTIVATIONS} | {
    "swish": "silu",
    "lrelu": "leaky_relu",
    "crelu": "celu",
    "hardsilu": "hard_swish",
    "none": "identity",
    "": "identity",
}


def activation(name: str) -> nn.Module:
    if (known := _SPELLINGS.get(name.lower().replace("_", ""))) is None:
        raise InputError(
            f"Unknown activation {name!r}. Give the right one with --set activation=, from: "
            f"{', '.join(ACTIVATIONS)}. For any other, export the policy as a live object."
        )
    return ACTIVATIONS[known]()


def activations(names: Sequence[str], count: int) -> list[nn.Module]:
    """Give each of `count` layers its own activation, or the only one that is named."""
    if len(names) not in (1, count):
        raise InputError(f"{len(names)} activations are named for {count} layers. Give one, or one for each.")
    return [activation(name) for name in (names if len(names) == count else [*names] * count)]


def linear(tensors: SavedTensors) -> nn.Linear:
    outputs, inputs = tensors["weight"].take(2).shape
    return tensors.fill(nn.Linear(inputs, outputs, bias=bool(tensors["bias"])))


def norm(tensors: SavedTensors, axes: int = 1, epsilon: float = 1e-5) -> nn.Module:
    """Build a batch norm over `axes` spatial axes, a layer norm or nothing, as the tensors show."""
    if not tensors:
        return nn.Identity()
    shape = tuple(tensors["weight"].take().shape)
    if tensors["running_mean"]:
        return tensors.fill((nn.BatchNorm2d if axes == 2 else nn.BatchNorm1d)(shape[0], epsilon))
    return tensors.fill(nn.LayerNorm(shape, epsilon))


def numbered(tensors: SavedTensors) -> list[SavedTensors]:
    """Find the linear layers of a Sequential in which each is followed by one activation."""
    return [tensors[0], *itertools.takewhile(bool, (tensors[index] for index in itertools.count(2, 2)))]


def mlp(
    linears: Sequence[SavedTensors],
    names: Sequence[str],
    *,
    activate_last: bool = False,
    norms: Sequence[nn.Module] = (),
) -> nn.Sequential:
    """Chain linear layers, each with its activation from `names`, and after that its norm, if any."""
    after = activations(names, len(linears) if activate_last else len(linears) - 1)
    steps = itertools.zip_longest(map(linear, linears), after, norms)
    return nn.Sequential(*(layer for step in steps for layer in step if layer is not None))


def linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


def widths(module: nn.Module) -> list[int]:
    return [layer.out_features for layer in linear_layers(module)]


def input_width(*modules: nn.Module) -> int:
    """Return how many numbers the first linear or recurrent layer in `modules` takes."""
    layers = (x for module in modules for x in module.modules() if isinstance(x, (nn.Linear, nn.RNNBase)))
    first = next(layers)
    return int(first.in_features if isinstance(first, nn.Linear) else first.input_size)


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def residual_mlp(tensors: SavedTensors) -> nn.Sequential:
    """Build blocks of two normalised linear layers with ReLU, between a batch norm and an RMS norm."""

    def block(place: SavedTensors) -> Residual:
        halves = ((linear(place[f"linear{i}"]), norm(place[f"norm{i}"]), nn.ReLU()) for i in (1, 2))
        return Residual(*itertools.chain(*halves))

    first, blocks = linear(tensors["input_layer"]), (block(tensors["blocks"][i]) for i in tensors["blocks"])
    last = tensors["output_norm"].fill(nn.RMSNorm(first.out_features, 1e-6))
    return nn.Sequential(norm(tensors["input_norm"]), first, *blocks, last, linear(tensors["output_layer"]))


class Vector(nn.Module):
    """This layer gives every row the same learned vector, such as a std."""

    def __init__(self, tensors: SavedTensors) -> None:
        super().__init__()
        self.value = nn.Parameter(tensors.take(1))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.value.expand(rows.shape[0], -1)


def normalized(x: torch.Tensor, statistics: InputStatistics | None) -> torch.Tensor:
    if statistics is None:
        return x
    mean = torch.tensor(statistics.mean).float().reshape(x.shape[1:])
    std = torch.tensor(statistics.std).float().reshape(x.shape[1:])
    scaled = (x - mean) / std
    return scaled if statistics.clip is None else scaled.clamp(-statistics.clip, statistics.clip)


class Denormalize(nn.Module):
    """This layer takes a critic's output back to the scale of the returns."""

    def __init__(self, statistics: InputStatistics | None) -> None:
        super().__init__()
        self.scale = statistics and (statistics.mean.item(), statistics.std.item(), statistics.clip)

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        mean, std, clip = self.scale or (0, 1, None)
        return (value if clip is None else value.clamp(-clip, clip))[:, 0] * std + mean


class Lambda(nn.Module):
    """This layer applies a function that has no weights."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


class Branches(nn.ModuleList):
    """These layers take the same input, and their outputs are concatenated."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([layer(x) for layer in self], -1)
