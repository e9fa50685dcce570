"""A pretrained ResNet-18 on photographs. Random weights would flatter both Winograd's method and int8."""

import runpy

import numpy as np
import pytest
import torch

from policyport import targets
from policyport.graph.lower import lower
from policyport.graph.precision.plans import PrecisionPlanner
from policyport.runtime.runners import open_program
from tests.conftest import ROOT
from tests.support import HAS_COMPILER

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAS_COMPILER, reason="needs a C compiler")]

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
IN_A_BLOCK = {
    "conv1": "layers.0",
    "bn1": "layers.1",
    "conv2": "layers.3",
    "bn2": "layers.4",
    "downsample": "shortcut",
}


def our_name(name):
    first, *rest = name.split(".")
    if not first.startswith("layer"):
        return ".".join([{"conv1": "0", "bn1": "1", "fc": "14"}[first], *rest])
    return ".".join([str(2 + 2 * int(first[-1]) + int(rest[0])), IN_A_BLOCK[rest[1]], *rest[2:]])


def pretrained():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    try:
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except OSError as error:
        pytest.skip(f"needs the weights of timm/resnet18.a1_in1k: {error}")
    network = runpy.run_path(str(ROOT / "benchmarks/camera_networks.py"))["resnet18"](1000).eval()
    network.load_state_dict({our_name(name): x for name, x in weights.items()})
    return network


def crops(count, seed):
    """Parts of scikit-learn's two photographs, of a temple and of a flower."""
    from sklearn.datasets import load_sample_images

    photos, rng = load_sample_images().images, np.random.default_rng(seed)
    corners = rng.integers([427 - 192, 640 - 256], size=(count, 2))
    pixels = np.float32([photos[at % 2][y : y + 192, x : x + 256] for at, (y, x) in enumerate(corners)])
    return np.ascontiguousarray(((pixels / 255 - MEAN) / STD).transpose(0, 3, 1, 2))


def test_the_scores_in_float32_and_int8_beside_those_in_float64(tmp_path):
    network, images = pretrained(), crops(8, seed=0)
    names = {"input_names": ["obs"], "output_names": ["action"]}
    program = lower(torch.onnx.export(network, (torch.tensor(images[:1]),), verbose=False, **names).model, 1)
    int8 = next(
        PrecisionPlanner(program, ["action"], None, "int8", {"obs": crops(32, seed=1)}).plans()
    ).program
    exact, errors = network.double()(torch.tensor(images).double()).detach().numpy(), {}
    for name, written in (("float32", program), ("int8", int8)):
        targets.write_program("c", written, tmp_path, name)
        run = open_program("c", tmp_path, name)
        scores = np.concatenate([run({"obs": image[None]})["action"] for image in images])
        errors[name] = np.abs(scores - exact).max() / np.abs(exact).max()
    assert errors["float32"] < 1e-5 and errors["int8"] < 0.05, errors
