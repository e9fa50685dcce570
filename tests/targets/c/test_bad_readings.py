"""A step refuses a bad reading by its status, and then leaves the state and the outputs as they were."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

import policyport
from policyport.contract import spaces
from policyport.contract.signature import Role, Signature
from policyport.graph.builder import op
from policyport.runtime.c.library import Struct
from policyport.runtime.runners import RefusedStep, open_program
from tests.policies.modules import mlp
from tests.targets.c import graphs
from tests.targets.c.toolchains import AVX2, Toolchain

OK, NAN, OUTSIDE_SPACE, NO_LEGAL_ACTION, NOT_FINITE = range(5)
MESSAGES = {NAN: "NaN", OUTSIDE_SPACE: "outside", NO_LEGAL_ACTION: "no legal", NOT_FINITE: "not be finite"}
BUILDS = {
    "plain": Toolchain("gcc", ("-std=c99", "-O1")),
    "fast-math-gcc": Toolchain("gcc", ("-O3", "-ffast-math", *AVX2), "avx2"),
    "fast-math-clang": Toolchain("clang", ("-O3", "-ffast-math", "-DPOLICY_PORTABLE")),
}
# The input, its element, what that is set to, and the status.
CASES = [
    *(("obs_ranges", at, np.nan, NAN) for at in (0, 17, 36)),
    ("obs_ranges", 3, np.copysign(np.nan, -1), NAN),
    ("obs_ranges", 36, -np.inf, OUTSIDE_SPACE),
    ("obs_ranges", 36, np.inf, OK),
    ("obs_ranges", 5, np.finfo("f4").max, OK),
    ("obs_pose", 0, np.inf, OUTSIDE_SPACE),
    ("obs_pose", 0, 50, OK),  # environments often leave a Box's finite bounds
    ("obs_pose", 1, np.inf, OUTSIDE_SPACE),
    ("obs_pose", 1, -np.inf, NOT_FINITE),  # in the action
    ("obs_pose", 2, np.inf, NOT_FINITE),  # in the state
    ("obs_pose", 2, 3e38, NOT_FINITE),
    ("obs_pose", 3, np.inf, NOT_FINITE),  # in the scores of a choice
    *(("obs_gears", 0, gear, OUTSIDE_SPACE) for gear in (-2, 2, -(2**31))),
    *(("obs_gears", 1, gear, OUTSIDE_SPACE) for gear in (0, 6)),
    ("obs_gears", slice(None), (1, 5), OK),
    ("obs_mask", slice(None), (0, 0, 1, 1, 1), NO_LEGAL_ACTION),
    ("obs_mask", slice(None), (1, 1, 0, 0, 0), NO_LEGAL_ACTION),
    ("obs_mask", slice(None), (0, 1, 0, 0, 1), OK),
]


def driver():
    """It clamps its lidar. Each part of its pose reaches one result, and nothing clamps those."""
    observation = {
        "ranges": spaces.box((37,), low=0),
        "pose": spaces.box((4,), low=[-1, -np.inf, -np.inf, -np.inf], high=[1, 1, np.inf, np.inf]),
        "gears": spaces.choices([3, 5], start=[-1, 1]),
        "mask": spaces.box((5,), "bool"),
    }

    def compute(ranges, pose, gears, mask, memory):
        speed, height, heading = (op("Slice", pose, [at], [at + 1], [1]) for at in (1, 2, 3))
        seen = op("Tanh", graphs.dense(op("Min", ranges, np.float32(10)).typed((37,)), 3, 0) + memory)
        opposed = np.array([[1, 2, 3], [-3, -2, -1]], np.float32)
        scores = seen + op("MatMul", op("Concat", heading, heading, axis=1), opposed)
        # As a sampler's test for a possible choice does, this hides a NaN from the argmax.
        scores = op("Where", op("Greater", scores, np.float32(-1e6)), scores, np.float32(-1e9))
        choice = op("ArgMax", scores, axis=1, keepdims=0).astype(np.int32)
        return [seen + height * 2, seen + speed, choice]

    action = spaces.Dict({"steer": spaces.box((3,)), "lane": spaces.Discrete(3)})
    graph = graphs.graph_of(spaces.Dict(observation), action, {"memory": ("float32", (3,))}, compute)
    signature = graph.manifest.signature
    inputs = tuple(replace(x, mask_groups=(2, 3)) if x.name == "obs_mask" else x for x in signature.inputs)
    return replace(graph, manifest=replace(graph.manifest, signature=Signature(inputs, signature.outputs)))


def readings(graph, rows):
    """Good rows, of which every third is then changed as one of CASES says. Returns their statuses too."""
    good = graphs.random_rows(graph, rows) | {"obs_mask": np.ones((rows, 5), bool)}
    good |= {"obs_gears": np.tile(np.int32([-1, 1]), (rows, 1))}
    changed, statuses = {name: array.copy() for name, array in good.items()}, np.zeros(rows, int)
    for row, (name, at, value, status) in zip(range(0, rows, 3), CASES, strict=False):
        changed[name][row, at], statuses[row] = value, status
    return good, changed, statuses


def structs(graph, arrays):
    """The three arrays of C structs. The outputs hold a pattern that no step writes."""
    signature, rows = graph.manifest.signature, len(arrays["obs_pose"])
    sides = (signature.step_inputs, signature.having(Role.STATE), signature.step_outputs)
    made = [np.zeros(rows, Struct((x.name, x.dtype, x.shape) for x in side).dtype) for side in sides]
    for struct in made:
        for name in struct.dtype.names:
            struct[name] = arrays.get(name, -7)
    return made


def assert_steps_as_onnx(graph, folder, arrays, statuses, state, outputs):
    expected, (_, old_state, old_outputs) = (
        graphs.runner(graph, folder, "onnx")(arrays),
        structs(graph, arrays),
    )
    taken = statuses == OK
    assert (state[~taken] == old_state[~taken]).all() and (outputs[~taken] == old_outputs[~taken]).all()
    np.testing.assert_allclose(state["state_memory"][taken], expected["next_state_memory"][taken], atol=1e-4)
    for name in outputs.dtype.names:
        np.testing.assert_allclose(outputs[name][taken], expected[name][taken], atol=1e-4)


@pytest.fixture(scope="module", params=BUILDS)
def library(request, tmp_path_factory):
    folder, toolchain = tmp_path_factory.mktemp("readings"), BUILDS[request.param]
    graphs.write(driver(), folder)
    # Linked apart, since linking with -ffast-math would change how this whole process rounds.
    replace(toolchain, flags=(*toolchain.flags, "-fPIC", "-c")).build(folder / "p.o", folder / "c/policy.c")
    toolchain.require_cpu()
    return ctypes.CDLL(str(Toolchain("gcc", ("-shared",)).build(folder / "p.so", folder / "p.o")))


def test_each_bad_reading_has_its_status(library, tmp_path):
    graph = driver()
    _, arrays, statuses = readings(graph, 3 * len(CASES))
    made = structs(graph, arrays)
    found = [library.policy_act(*(x[row:].ctypes for x in made)) for row in range(len(statuses))]
    assert found == statuses.tolist()
    assert_steps_as_onnx(graph, tmp_path, arrays, statuses, *made[1:])


@pytest.mark.parametrize("rows", [5, 70, 128])  # one by one, a tile and a rest, and whole tiles
def test_the_good_rows_of_a_batch_step_as_if_all_were_good(library, rows, tmp_path):
    graph, workspace = driver(), np.empty(2**20, np.uint8)
    good, arrays, statuses = readings(graph, rows)
    clean, mixed = structs(graph, good), structs(graph, arrays)
    for made, status in ((clean, OK), (mixed, NAN)):
        arguments = (*(x.ctypes for x in made), ctypes.c_size_t(rows), workspace.ctypes)
        assert library.policy_act_batch(*arguments) == status
    assert_steps_as_onnx(graph, tmp_path, arrays, statuses, *mixed[1:])
    unchanged = np.arange(rows) % 3 > 0
    assert all((a[unchanged] == b[unchanged]).all() for a, b in zip(clean, mixed, strict=True))


@pytest.mark.parametrize("target", ["c", pytest.param("wasm", marks=pytest.mark.slow)])
def test_a_runner_raises_for_a_status(target, tmp_path, c_compiler):
    if target == "wasm":
        pytest.importorskip("ziglang"), pytest.importorskip("wasmtime")
    graph = driver()
    run, (good, arrays, statuses) = graphs.runner(graph, tmp_path, target), readings(graph, 3 * len(CASES))
    run(good)
    for row in np.flatnonzero(statuses):
        with pytest.raises(RefusedStep, match=MESSAGES[statuses[row]]):
            run({name: array[row : row + 2] for name, array in arrays.items()})


def test_the_act_program_of_training_refuses_them_too(tmp_path, c_compiler):
    policyport.export(mlp(3, 8, 2), tmp_path, obs_shape=(3,), head="argmax", to="c", train="dqn")
    act, weights = open_program("c", tmp_path / "train", "train_act"), tmp_path / "train/weights.bin"
    for reading, status in ((np.nan, NAN), (np.inf, NOT_FINITE)):
        with pytest.raises(RefusedStep, match=MESSAGES[status]):
            act({"weights": np.fromfile(weights, "<f4"), "obs": np.full((1, 3), reading, np.float32)})


@pytest.mark.parametrize("rows", [1, 64])  # one step, and a tile
def test_an_id_outside_its_box_is_refused_where_a_table_lacks_it(rows, tmp_path, c_compiler):
    table = np.random.default_rng(0).standard_normal((12, 16)).astype(np.float32)

    def compute(ids):
        return [graphs.dense(op("Gather", table, ids).typed((2, 16)).reshape((32,)), 3, 0)]

    graph = graphs.graph_of(spaces.box((2,), "int32", 0, 9), spaces.box((3,)), {}, compute)
    run, onnx = graphs.runner(graph, tmp_path), graphs.runner(graph, tmp_path, "onnx")
    ids = np.ones((rows, 2), np.int32)
    ids[-1, 1] = 11
    np.testing.assert_allclose(run({"obs": ids})["action"], onnx({"obs": ids})["action"], atol=1e-4)
    for stray in (12, -13):
        ids[-1, 1] = stray
        with pytest.raises(RefusedStep, match="outside its space"):
            run({"obs": ids})
