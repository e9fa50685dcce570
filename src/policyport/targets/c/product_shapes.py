"""What the kernels for float and for int8 products are told in the same words."""

from policyport.graph.program import Value
from policyport.targets.c.body import Body
from policyport.targets.c.fusion import Group
from policyport.targets.c.layout import padded
from policyport.targets.c.views import View, merge_axes

AXES = 3  # into which a kernel splits the rows, and the depth
_KEEPS_VALUES = ("reshape", "transpose", "slice", "max_pool")


def shape_constant(struct: str, *fields: object) -> str:
    return f"static const {struct} shape = {{{', '.join(map(str, fields))}}};"


def axes_field(view: View) -> str:
    (view,) = merge_axes(view)
    pairs = [(1, 0)] * (AXES - len(view.shape)) + list(zip(view.shape, view.strides, strict=True))
    return "{" + ", ".join(f"{{{count}, {stride}}}" for count, stride in pairs) + "}"


def activation_field(group: Group) -> str:
    return f"PP_{group.activation.upper()}"


def bias_of(body: Body, group: Group) -> View | None:
    return body.dense(group.bias) if group.bias else None


def padded_images(body: Body, group: Group) -> View:
    return padded(body, body.view(group.first.inputs[0]), ((0, 0), *group.first.attrs["pads"], (0, 0)), 0)


def windows(group: Group, images: View) -> tuple[View, View]:
    """Give the corner of each of a convolution's windows, and the taps of the first."""
    convolution, attrs = group.first, group.first.attrs
    corners = images.axes((0, 1, 2)).slice((0, 0, 0), convolution.output.shape[:3], (1, *attrs["strides"]))
    taps = images.axes((1, 2, 3)).slice((0, 0, 0), convolution.inputs[1].shape[1:], (*attrs["dilations"], 1))
    return corners, taps


def follows_relu(x: Value) -> bool:
    while x.node is not None and x.node.op in _KEEPS_VALUES:
        x = x.node.inputs[0]
    return x.node is not None and x.node.op == "relu"
