"""PyTorch layers of every kind that policies use, with PyTorch's own answers.

An export takes a second or so, so each family is one model with an output per layer.
"""

import logging
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import nn

ROWS = 3


class Fn(nn.Module):
    """`function(x, *parts)`, where the parts are its layers."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


class Family(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleDict({k: v if isinstance(v, nn.Module) else Fn(v) for k, v in layers.items()})

    def forward(self, x):
        return tuple(layer(x) for layer in self.layers.values())


def activations():
    kinds = "ReLU ReLU6 LeakyReLU PReLU ELU SELU CELU GELU SiLU Mish Tanh Sigmoid Hardtanh Hardsigmoid"
    kinds += " Hardswish Softplus Softsign Softshrink Hardshrink"
    layers = {kind: getattr(nn, kind)() for kind in kinds.split()}
    layers |= {"gelu_tanh": nn.GELU("tanh"), "elu_2": nn.ELU(2.0), "softplus_beta": nn.Softplus(beta=3)}
    return layers | {"erf": torch.erf, "atan": torch.atan, "asinh": torch.asinh, "sign": torch.sign}


def convolutions():
    def after(padding):
        return nn.Sequential(padding, nn.Conv2d(4, 3, 3))

    def signal(layer):
        return nn.Sequential(nn.Flatten(2), layer)

    return {
        "plain": nn.Conv2d(4, 5, 3),
        "strided": nn.Conv2d(4, 5, (4, 3), stride=(3, 2), padding=(1, 2), bias=False),
        "same_even": nn.Conv2d(4, 5, (2, 4), padding="same", dilation=(3, 1)),
        "dilated_strided": nn.Conv2d(4, 5, 3, stride=2, dilation=2, padding=1),
        "grouped": nn.Conv2d(4, 6, 3, groups=2, padding=1),
        "depthwise": nn.Conv2d(4, 8, 3, groups=4, stride=2, padding=1),
        "depthwise_dilated": nn.Conv2d(4, 4, 3, groups=4, stride=(1, 2), dilation=2),
        **{
            mode: nn.Conv2d(4, 2, 3, padding=2, padding_mode=mode)
            for mode in ("reflect", "replicate", "circular")
        },
        "zero_padded": after(nn.ZeroPad2d((0, 1, 2, 0))),
        "constant_padded": after(nn.ConstantPad2d(1, 0.5)),
        "one_d": signal(nn.Conv1d(4, 6, 5, stride=3, padding=2, dilation=2, groups=2)),
        "transposed": nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
        "max_pool": nn.MaxPool2d(3, 2, padding=1),
        "max_pool_ceil": nn.MaxPool2d((2, 3), 2, ceil_mode=True),
        "max_pool_dilated": nn.MaxPool2d(2, 1, dilation=2),
        "max_pool_1d": signal(nn.MaxPool1d(4)),
        "avg_pool": nn.AvgPool2d(3, 2, padding=1),
        "avg_pool_inside": nn.AvgPool2d(3, 2, padding=1, count_include_pad=False, ceil_mode=True),
        "avg_pool_1d": signal(nn.AvgPool1d(4, 3)),
        "adaptive_avg": nn.AdaptiveAvgPool2d((4, 3)),
        "global_avg": nn.AdaptiveAvgPool2d(1),
        "nearest": nn.Upsample(scale_factor=2),
        "bilinear": nn.Upsample((6, 13), mode="bilinear"),
        "batch_norm": nn.BatchNorm2d(4),
        "group_norm": nn.GroupNorm(2, 4),
        "instance_norm": nn.InstanceNorm2d(4, affine=True),
    }


def vision():
    """A whole network, which takes its image as environments return it."""

    def block(*layers):
        return Fn(lambda x, inner: x + inner(x), nn.Sequential(*layers))

    def conv(channels=8, **options):
        return nn.Conv2d(channels, 8, 3, **{"padding": 1, **options})

    return {
        "network": nn.Sequential(
            Fn(lambda x: x.permute(0, 3, 1, 2).float() / 255),
            *(conv(3, stride=2), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)),
            block(nn.ReLU(), conv(), nn.GroupNorm(2, 8), nn.SiLU(), conv(padding_mode="reflect")),
            Fn(lambda x, gate: x * gate(x.mean((2, 3), keepdim=True)).sigmoid(), nn.Conv2d(8, 8, 1)),
            Fn(lambda x, side: torch.cat([x, side(x)], 1)[:, 2:, 1:], conv()),
            *(conv(14), nn.ReLU6(), nn.AvgPool2d(2, 1), nn.Flatten()),
            *(nn.Linear(8 * 3 * 4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3), nn.Hardtanh()),
        )
    }


def sequences():
    def steps(layer):
        return Fn(lambda x, rnn: rnn(x)[0], layer)

    def carried(x, lstm):
        state = x[:, 1:3].transpose(0, 1).contiguous()
        y, (hidden, cell) = lstm(x[:, :1], (state, state * 2))
        return torch.cat([y, hidden.transpose(0, 1), cell.transpose(0, 1)], 1)

    def attend(x, attention):
        padded = (x[:, :, 0] > 0.5) & (torch.arange(4) > 0)
        return attention(x, x, x, key_padding_mask=padded)[0]

    def causal(x):
        heads = x.unflatten(2, (2, 3)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads * 2, heads, is_causal=True)

    return {
        "lstm": steps(nn.LSTM(6, 5, batch_first=True, bidirectional=True)),
        "lstm_carried": Fn(carried, nn.LSTM(6, 6, 2, batch_first=True)),
        "gru": steps(nn.GRU(6, 5, 2, batch_first=True)),
        "rnn": steps(nn.RNN(6, 5, batch_first=True)),
        "lstm_cell": Fn(lambda x, cell: torch.cat(cell(x[:, 0], (x[:, 1], x[:, 2])), 1), nn.LSTMCell(6, 6)),
        "gru_cell": Fn(lambda x, cell: cell(x[:, 0], x[:, 1]), nn.GRUCell(6, 6)),
        "rnn_cell": Fn(lambda x, cell: cell(x[:, 0], x[:, 1]), nn.RNNCell(6, 6, nonlinearity="relu")),
        "attention": Fn(attend, nn.MultiheadAttention(6, 2, batch_first=True)),
        "causal": causal,
        "encoder": nn.TransformerEncoderLayer(6, 2, 8, activation="gelu", batch_first=True),
        "layer_norm": nn.LayerNorm([4, 6]),
        "rms_norm": nn.RMSNorm(6),
        "dense": nn.Sequential(nn.Linear(6, 7), nn.ReLU(), nn.Linear(7, 1, bias=False)),
        "einsum": lambda x: torch.einsum("bij,bkj->bik", x, x.cos()),
        "history": lambda x: torch.cat([x[:, 1:], x[:, :1] * 2], 1).flip(2).roll(1, 1),
    }


def decisions():
    def assign(x):
        x = x.clone()
        x[:, 2:4] = x[:, :2] * 3
        return x

    def write_through_masks(x):
        y = x.clone()
        y[x > 1] = -1e8
        y[~allowed(x)] -= x[~allowed(x)].exp()
        y[x[:, 1] > 0] = torch.arange(6.0)
        return y

    def allowed(x):
        return (x.flip(1) > 0) | (torch.arange(6) == 2)

    return {
        "embedding": Fn(lambda x, table: table((x > 0).sum(1)), nn.Embedding(7, 4)),
        "one_hot": lambda x: F.one_hot(x.argmin(1), 6).float(),
        "scatter": lambda x: torch.zeros_like(x).scatter(1, x.argmax(1, keepdim=True), 1.0),
        "pick": lambda x: x.exp().gather(1, x.argmax(1, keepdim=True)),
        "masked_argmax": lambda x: x.masked_fill(~allowed(x), -torch.inf).argmax(1),
        "masked_softmax": lambda x: x.masked_fill(~allowed(x), -torch.inf).softmax(1),
        "lowest_mask": lambda x: (x + ~allowed(x) * torch.finfo(torch.float32).min).softmax(1),
        "log_softmax": lambda x: (x * 100).log_softmax(1),
        "tie": lambda x: x.clamp(-0.1, 0.1).repeat(1, 7).argmax(1),
        "dueling": lambda x: x[:, :1] + x - x.mean(1, keepdim=True),
        "moments": lambda x: torch.stack([x.std(1), x.prod(1), x.amin(1), x.logsumexp(1), x.norm(dim=1)], 1),
        "any_all": lambda x: (x > 1).any(1) ^ (x > -1).all(1),
        "cumsum": lambda x: x.softmax(1).cumsum(1),
        "sort": lambda x: x.topk(3).values + x.max(1, keepdim=True).values,
        "chunks": lambda x: sum(x.chunk(3, 1)) + sum(x.unbind(1))[:, None],
        "integers": lambda x: (n := (x.clamp(-9, 9) * 9).long()) % 4 + n.amax(1, keepdim=True) // 4,
        "angles": lambda x: torch.atan2(x[:, :3], x[:, 3:]) + x[:, :3] % 0.7,
        "assign": assign,
        "write_through_masks": write_through_masks,
        "epsilon": lambda x: (x.relu() + 1e-8).log(),
        "float64": lambda x: (x.double() * 3).pow(2).float(),
        "nan_to_num": lambda x: x.log().nan_to_num(),
        "normalize": F.normalize,
    }


def _whole_range(rng):
    sizes = np.concatenate([np.geomspace(1e-12, 1e30, 150), np.linspace(0, 25, 150)])
    return np.stack([sizes, -sizes, rng.normal(size=300)]).astype(np.float32)


def _normal(*shape):
    return lambda rng: rng.normal(size=(ROWS, *shape)).astype(np.float32)


FAMILIES = {
    "activations": (activations, _whole_range),
    "convolutions": (convolutions, _normal(4, 9, 10)),
    "vision": (vision, lambda rng: rng.integers(0, 256, (ROWS, 20, 20, 3), np.uint8)),
    "sequences": (sequences, _normal(4, 6)),
    "decisions": (decisions, _normal(6)),
}


@dataclass(frozen=True)
class Exported:
    model: ir.Model
    feeds: dict[str, np.ndarray]
    expected: dict[str, np.ndarray]


def export(layers, x):
    family = Family(layers).eval()
    for name, tensor in family.state_dict().items():
        if "norm" in name or "running" in name or tensor.unique().numel() == 1:
            tensor.copy_(torch.rand(tensor.shape) + 0.5)  # a fresh norm layer does nothing
    example = torch.from_numpy(x)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = dict(zip(layers, (y.detach().numpy() for y in family(example)), strict=True))
        exported = torch.onnx.export(
            family,
            (example,),
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            opset_version=18,
            optimize=False,
            verbose=False,
        )
    graph = exported.model.graph
    for value, name in zip((*graph.inputs, *graph.outputs), ("x", *layers), strict=True):
        value.name = name
    return Exported(exported.model, {"x": x}, expected)


@cache
def family(name):
    layers, draw = FAMILIES[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return export(layers(), draw(np.random.default_rng(0)))
