"""Naming healthy files of kinds that policyport does not read, with the way forward."""

from contextlib import suppress
from pathlib import Path

from policyport.contract.errors import InputError
from policyport.files.reading import head, open_archive, zip_members

_VIA_ONNX = "Convert the acting function to ONNX there, and pass that file."
_SB2 = (
    "a checkpoint of Stable Baselines 2, which needs TensorFlow 1",
    "Load it there, save its graph as a SavedModel with tf.saved_model.simple_save, and pass that folder.",
)
_JAX = (
    "a checkpoint of JAX, such as Flax's or Haiku's",
    "Load it in a function that returns its inference function, and pass file.py:function with --obs-shape.",
)
_TENSORRT = ("a TensorRT engine", "Pass the .onnx file that it was built from.")
_SBX = ("a checkpoint of SBX (Stable Baselines Jax)", _JAX[1])
# By what the names in a folder or archive, or the first bytes of a file, all include.
_SIGNS: tuple[tuple[tuple[bytes, ...], tuple[str, str]], ...] = (
    ((b"\nparameter_list\n", b"\nparameters\n"), _SB2),
    ((b"_vectorize_action",), _SB2),
    ((b"stable_baselines.",), _SB2),
    ((b'"sbx.',), _SBX),
)
_JAX_SIGNS = (
    *(b"jax._src", b"jaxlib.", b"flax.", b"haiku.", b"brax."),
    *(b"\n_CHECKPOINT_METADATA\n", b"\nmanifest.ocdbt\n", b"\xa6kernel\xc7"),
)
_BY_SUFFIX = {
    ".tflite": ("a TFLite file, which is a target and not a source", "Pass the model that it was made from."),
    ".nn": ("a Barracuda file of Unity", "Pass the .onnx file that ML-Agents wrote beside it."),
    ".sentis": ("a Sentis file of Unity", "Pass the .onnx file that it was made from."),
    ".npz": ("an archive of numpy arrays", "Load them into a torch.nn.Module, and pass that."),
    ".msgpack": _JAX,
    ".engine": _TENSORRT,
    ".plan": _TENSORRT,
    **dict.fromkeys((".mat", ".pdparams", ".jld2"), ("a checkpoint of another framework", _VIA_ONNX)),
}
_LOOKED_AT = 2**16


def refuse_foreign(path: Path) -> None:
    """Raise InputError if the names in `path`, or its first bytes, show a framework that is not read."""
    content = _content(path)
    if found := next((kind for signs, kind in _SIGNS if all(sign in content for sign in signs)), None):
        raise _named(path, *found)


def refuse_other_jax(path: Path) -> None:
    """Raise InputError for a checkpoint of JAX that no source has taken."""
    content = _content(path)
    if any(sign in content for sign in _JAX_SIGNS):
        raise _named(path, *_JAX)


def refuse_by_suffix(path: Path) -> None:
    if found := _BY_SUFFIX.get(path.suffix.lower()):
        raise _named(path, *found)


def _content(path: Path) -> bytes:
    names = [entry.name for entry in path.iterdir()] if path.is_dir() else zip_members(path)
    if path.is_file() and not names:
        start = head(path, _LOOKED_AT)
        return start if start[:1] >= b"\x80" else b""  # a pickle or MessagePack
    listing = "\n".join(["", *names, ""]).encode(errors="replace")
    if path.is_file() and "data" in names:
        with suppress(Exception), open_archive(path) as archive, archive.open("data") as data:
            return listing + data.read(_LOOKED_AT)
    return listing


def _named(path: Path, kind: str, way_forward: str) -> InputError:
    return InputError(f"{path} is {kind}. policyport does not read that. {way_forward}")
