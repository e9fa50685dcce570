"""How far C and onnxruntime are from float64 on a pretrained ResNet-18. Random weights would flatter both.

python benchmarks/winograd_accuracy.py PHOTO...
"""

import sys
import tempfile

import numpy as np
import torch
from camera_networks import resnet18
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file

import policyport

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


def main(photos):
    network, weights = (
        resnet18(1000).eval(),
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")),
    )
    network.load_state_dict({our_name(name): x for name, x in weights.items()})
    pixels = np.float32([Image.open(photo).convert("RGB").resize((256, 192)) for photo in photos])
    images = ((pixels / 255 - MEAN) / STD).transpose(0, 3, 1, 2)
    with tempfile.TemporaryDirectory() as folder:
        policyport.export(network, folder, obs_shape=images.shape[1:], to=["c"])
        exact = network.double()(torch.tensor(images).double()).detach().numpy()
        for target in ("onnx", "c"):
            error = np.abs(policyport.load(folder, target).predict(images)[0] - exact).max()
            print(f"{target}: {error / np.abs(exact).max():.1e} of the largest score")


if __name__ == "__main__":
    main(sys.argv[1:])
