"""Finding the order of a robot's joints, which an env.yaml lacks."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from policyport.contract.errors import InputError
from policyport.contract.facts import Facts
from policyport.contract.settings import JOINT_NAMES
from policyport.files.yaml_files import read_yaml
from policyport.robots.formats.patterns import Articulation
from policyport.robots.formats.records import Entry

_WHERE = (
    "Isaac Lab's env.yaml names joints by regular expressions, and their order lies in the robot's USD file. "
    "It is seldom that of the URDF. In Isaac Lab, print env.unwrapped.scene[{asset!r}].joint_names."
)


def articulation_of(file: Path, asset: str, listed: Sequence[str], facts: Facts) -> Articulation:
    """Take the joints from the user, from the run's other files, or else as `listed`, if any are."""
    if JOINT_NAMES.name not in facts.given:
        folder = file.absolute().parent
        stated = dict(_stated_orders(folder.parent, asset)) if folder.name == "params" else {}
        if len(set(stated.values())) > 1:
            raise InputError(f"{' and '.join(stated)} differ in their joints. Say which hold: {JOINT_NAMES}.")
        for source, names in stated.items():
            facts.found(JOINT_NAMES, names, source)
            return Articulation(names)
        if listed:
            return Articulation(tuple(listed), is_whole=False)
    return Articulation(facts.settle(JOINT_NAMES, _WHERE.format(asset=asset)))


def _stated_orders(run: Path, asset: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    from policyport.frontends.onnx.reading import metadata_of

    for path in run.glob("io_descriptors/IO_descriptors.yaml"):
        if names := Entry(read_yaml(path)).get("articulations", asset, "joint_names"):
            yield path.name, JOINT_NAMES.parse(names)
    for path in sorted((*run.glob("*.onnx"), *run.glob("exported/*.onnx"))):
        if names := metadata_of(path).get("joint_names"):
            yield path.name, JOINT_NAMES.parse(names)
