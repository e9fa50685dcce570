"""policy.h and policy.c as a C programmer meets them."""

import re
import subprocess

import numpy as np
import pytest
import torch
from scipy import stats

import policyport
from policyport.contract.errors import InputError
from tests.targets.c import graphs
from tests.targets.c.toolchains import CORTEX_M4, Toolchain

GCC = Toolchain("gcc", ("-std=c99", "-O2"))
GXX = Toolchain("g++", ("-x", "c++", "-O1"))


def build(toolchain, folder, main, *sources):
    (folder / "main.c").write_text(f"#include <stdio.h>\n#include <string.h>\n{main}\n")
    return toolchain.build(folder / "main", folder / "main.c", *sources)


def defined(folder, name):
    return int(re.search(rf"#define POLICY_{name} (\d+)", (folder / "c/policy.h").read_text())[1])


def test_structs_are_plain_arrays_in_the_signatures_order(tmp_path):
    graph = graphs.mixed()
    graphs.write(graph, tmp_path)
    main = """#include "c/policy.h"
    int main(void) {
        const policy_inputs in = {{1, 0, 200}, {0.5f, -1, 2, 3}, {0, 1, 2, 3, 255}, {2}};
        policy_outputs out;
        policy_reset(NULL);
        policy_act(&in, NULL, &out);
        printf("%d %d %d %d %d %d %.9g %.9g", (int)offsetof(policy_inputs, obs_flags),
               (int)offsetof(policy_inputs, obs_position), (int)offsetof(policy_inputs, obs_image),
               (int)offsetof(policy_inputs, obs_level), (int)sizeof in, (int)sizeof out,
               (double)out.action[0], (double)out.action[1]);
        return 0;
    }"""
    printed = [*map(float, GCC.run(build(GCC, tmp_path, main, tmp_path / "c/policy.c")).split())]
    obs = {"flags": [1, 0, 1], "position": [[0.5, -1], [2, 3]], "image": [0, 1, 2, 3, 255], "level": 2}
    assert printed[:6] == [0, 4, 20, 28, 32, 8]
    np.testing.assert_allclose(printed[6:], graphs.policy(graph, tmp_path, "onnx").act(obs), atol=1e-6)


def test_prefixed_policies_link_into_one_program_and_compile_as_one_file(tmp_path):
    walker, turret = graphs.feed_forward(), graphs.recurrent()
    graphs.write(walker, tmp_path / "walker", prefix="walker")
    graphs.write(turret, tmp_path / "turret", prefix="Turret2")
    main = """#include "walker/c/policy.h"
    #include "turret/c/policy.h"
    int main(void) {
        static char workspace[WALKER_WORKSPACE_BYTES];
        const walker_inputs legs = {{1, 2, 3, 4, 5}};
        const Turret2_inputs aim = {{1, 2, 3, 4, 5}};
        walker_outputs torque;
        Turret2_outputs choice;
        Turret2_state state;
        walker_act_with(&legs, NULL, &torque, workspace);
        printf("%.9g", (double)torque.action[2]);
        memset(&state, 1, sizeof state);
        Turret2_reset(&state);
        for (int i = 0; i < 8; i++) Turret2_act(&aim, &state, &choice), printf(" %d", (int)choice.action[0]);
        return 0;
    }"""
    sources = [tmp_path / name / "c/policy.c" for name in ("walker", "turret")]
    obs, reference = [1, 2, 3, 4, 5], graphs.policy(turret, tmp_path, "onnx")
    expected = [graphs.policy(walker, tmp_path, "onnx").act(obs)[2], *(reference.act(obs) for _ in range(8))]
    linked = GCC.run(build(GCC, tmp_path, main, *sources))
    np.testing.assert_allclose([*map(float, linked.split())], expected, atol=1e-5)
    as_one = "".join(f'#include "{source}"\n' for source in sources) + main
    assert GXX.run(build(GXX, tmp_path, as_one)).split()[1:] == linked.split()[1:]
    assert not re.search(r"\b(pp|policy)_", sources[0].read_text(), re.IGNORECASE)


@pytest.mark.parametrize("prefix", ["", "2fast", "_x", "a-b", "a b", "é", "x\n", "x*/", None])
def test_a_prefix_must_start_a_c_name(prefix, tmp_path):
    with pytest.raises(InputError, match="cannot start a C name"):
        graphs.write(graphs.feed_forward(), tmp_path, prefix=prefix)


@pytest.mark.parametrize(
    ("names", "members"),
    [
        (["s_t", "pp_load", "OBS", "state", "$step"], ["s_t", "pp_load", "OBS", "state", "step"]),
        (["class", "int", "NAN", "linux", "int!"], ["t_class", "t_int", "t_NAN", "t_linux", "t_int"]),
        (["*/ #error x", "??/", "位置", "a\\", "0"], ["error_x", "t_", "t__2", "a", "t_0"]),
        (
            ["M_PI", "POLICY_LANES", "__LINE__", "INT32_MAX", "int32_t"],
            ["t_M_PI", "t_POLICY_LANES", "t___LINE__", "t_INT32_MAX", "t_int32_t"],
        ),
    ],
)
def test_names_stay_text(names, members, tmp_path):
    signature = graphs.mixed().manifest.signature
    originals = [spec.name for spec in (*signature.inputs, *signature.outputs)]
    graphs.write(graphs.mixed(dict(zip(originals, names, strict=True))), tmp_path)
    declared = re.findall(r"^    \w+ (\w+)\[\d+\];", (tmp_path / "c/policy.h").read_text(), re.MULTILINE)
    assert declared == [*members[:4], "unused", members[4]]
    GXX.build(tmp_path / "policy.o", "-fsyntax-only", tmp_path / "c/policy.c")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_source_compiles_alone_and_has_no_heap_and_no_mutable_global(compiler, tmp_path):
    graphs.write(graphs.recurrent(), tmp_path)
    (tmp_path / "c/policy.h").unlink()
    built = Toolchain(compiler, ("-std=c99", "-O3", "-c")).build(
        tmp_path / "policy.o", tmp_path / "c/policy.c"
    )
    symbols = [line.split()[-2:] for line in subprocess.check_output(["nm", built], text=True).splitlines()]
    public = {"policy_reset", *(f"policy_act{x}" for x in ("", "_with", "_on", "_batch", "_batch_on"))}
    assert {name for kind, name in symbols if kind == "T"} == public
    assert {kind for kind, _ in symbols} <= set("TtrU")
    needed = {name for kind, name in symbols if kind == "U"}
    assert needed <= {"memcpy", "memset", "sinf", "rintf", "__stack_chk_fail", "_GLOBAL_OFFSET_TABLE_"}


def test_the_header_states_the_memory_and_buffers_are_reused(tmp_path):
    for depth in (3, 12):
        graphs.write(graphs.feed_forward(width=32, depth=depth), tmp_path / str(depth))
    assert (
        defined(tmp_path / "3", "WORKSPACE_BYTES")
        == defined(tmp_path / "12", "WORKSPACE_BYTES")
        <= 3 * 32 * 4
    )
    weights, biases = 5 * 32 + 11 * 32 * 32 + 32 * 3, 32 + 3  # equal biases are stored once
    assert defined(tmp_path / "12", "WEIGHT_BYTES") == 4 * (weights + biases)


def test_only_the_kernels_in_use_are_pasted_and_the_batch_shares_the_weights(tmp_path):
    graphs.write(graphs.feed_forward(width=256), tmp_path)
    source = (tmp_path / "c/policy.c").read_text()
    assert "policy_gemm(" in source and "policy_softmax" not in source
    assert source.count("[256, 256], packed") == 1


def test_links_for_a_cortex_m4_in_the_stated_flash(tmp_path, record_property):
    graphs.write(graphs.feed_forward(), tmp_path)
    main = """#include "c/policy.h"
    static policy_inputs in;
    static policy_outputs out;
    int main(void) { policy_act(&in, NULL, &out); return out.action[0] > 0; }"""
    firmware = build(CORTEX_M4, tmp_path, main, tmp_path / "c/policy.c")
    report = subprocess.check_output(["arm-none-eabi-size", firmware], text=True)
    flash, data, zeroed = map(int, report.splitlines()[1].split()[:3])
    print(report)
    record_property("cortex_m4_flash_bytes", flash)
    assert 0 < flash - defined(tmp_path, "WEIGHT_BYTES") < 4096
    assert data + zeroed < 1024


class Drawing(torch.nn.Module):
    def forward(self, obs):
        return obs + torch.randn(len(obs), 3)[:, :2] * torch.rand_like(obs)


@pytest.mark.parametrize("toolchain", [GCC, GXX], ids=["c", "c++"])
def test_the_generator_fills_each_noise_input_as_the_header_says(toolchain, tmp_path):
    policyport.export(Drawing(), tmp_path / "out", to=["c"], obs_shape=2, sample=True, prefix="arm")
    header = (tmp_path / "out/c/policy.h").read_text()
    assert "noise_action_0[3]; /* standard normal" in header and "noise_action_1[2]; /* uniform" in header
    main = """#include "out/c/policy.h"
    int main(void) {
        arm_inputs in = {{7, 8}, {0}, {0}};
        arm_random random;
        for (int row = 0; row < 12000; row++) {
            if (row % 4000 == 0) arm_seed(&random, (uint64_t)(row / 8000));
            arm_draw_noise(&in, &random);
            for (int at = 0; at < 2; at++)
                printf("%g %.9g ", (double)in.obs[at], (double)in.noise_action_1[at]);
            for (int at = 0; at < 3; at++) printf("%.9g ", (double)in.noise_action_0[at]);
        }
        return 0;
    }"""
    printed = toolchain.run(build(toolchain, tmp_path, main, tmp_path / "out/c/policy.c"))
    first, again, other = np.array(printed.split(), float).reshape(3, 4000, 7)
    assert (first == again).all() and (first[:, [0, 2]] == [7, 8]).all()
    noise = np.hstack([rows[:, [1, 3, 4, 5, 6]] for rows in (first, other)])
    assert all(
        stats.kstest(x, "uniform" if at % 5 < 2 else "norm").pvalue > 1e-3 for at, x in enumerate(noise.T)
    )
    assert np.abs(np.corrcoef(noise.T) - np.eye(10)).max() < 0.06
