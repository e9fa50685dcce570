"""policy.mjs, its types and its page, in Node and in Chromium, against the trace and Python's `act`."""

import html
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

import policyport
from policyport.contract import spaces
from tests.policies.modules import mlp
from tests.support import manifest_of, steps_of
from tests.targets.c import graphs, test_bad_readings
from tests.targets.wasm.scripts import TYPED_ROWS, arguments, assert_replayed, js, replay, write_script

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("wasm")]

NESTED, MASKED, GAUSSIAN = "module-nested", "sb3-sampling-masked-multi", "sb3-sampling-gaussian"
RECURRENT, TRANSFORMER = "sb3-recurrent-value", "decision-transformer-past-its-context"
MIXED, CNN = "sb3-ppo-mixed-dict", "sb3-dqn-cnn"
KINDS = [NESTED, MASKED, GAUSSIAN, RECURRENT, TRANSFORMER, MIXED, CNN]


def steps_in(bundle):
    return steps_of(manifest_of(bundle), dict(np.load(bundle / "trace.npz")))


@pytest.mark.parametrize("engine", ["node", "chromium"])
def test_replays_the_trace(engine, request, site, exported):
    run, bundles = request.getfixturevalue(engine), [*map(exported, KINDS)]
    results = run(write_script(site, *(line for bundle in bundles for line in replay(bundle, 120))))
    for bundle, steps in zip(bundles, results, strict=True):
        assert_replayed(bundle, steps)


def test_int8_is_a_third_of_the_size_and_acts_alike(site, node):
    network, obs = mlp(17, 256, 256, 6), np.random.default_rng(0).standard_normal((80, 17)).astype("f4")
    actions = network(torch.tensor(obs)).detach().numpy()
    np.savez(site / "int8.npz", obs=obs[:64], action=actions[:64], episode_start=np.arange(64) == 0)
    options = {"obs_shape": (17,), "to": ["wasm"], "precision": "int8", "trace": site / "int8.npz"}
    figures = policyport.export(network, site / "int8", max_error=0.05, **options).precision["wasm"]
    assert (site / "int8/wasm/policy.wasm").stat().st_size < 0.40 * figures["float32_bytes"]
    calls = (f"results.push(policy.act({js(row)}));" for row in obs[64:])
    results = node(write_script(site, "policy = await open('int8');", *calls))
    np.testing.assert_allclose(results, actions[64:], atol=0.03 * np.abs(actions).max())


def spoiled(value):
    """Copies of a step with one thing changed in each. Most are wrong."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield {other: x for other, x in value.items() if other != key}
            yield from (value | {key: changed} for changed in spoiled(part))
    elif isinstance(value, tuple):
        yield value[:-1]
        for at, part in enumerate(value):
            yield from ((*value[:at], changed, *value[at + 1 :]) for changed in spoiled(part))
    elif not isinstance(value, str):
        array = np.asarray(value)
        yield from (array[None], np.zeros_like(array), np.append(array, 0), [array.tolist(), 0])
        for last in (np.nan, -np.inf, 1e39, 2**31, 256, 9, 2, 0.5, -1, True, None, "1", [0]):
            cells = array.astype(object)
            cells[(-1,) * array.ndim] = last
            yield cells.tolist()
            if isinstance(last, (int, float)):
                yield cells.astype(float)
    yield from (None, "slow")


@pytest.mark.parametrize("kind", [NESTED, MASKED, RECURRENT, TRANSFORMER, MIXED])
def test_refuses_what_python_refuses_and_keeps_the_state(kind, site, exported, node):
    """A policy with memory takes the same calls in onnxruntime, so a state that was moved would show."""
    bundle, has_memory = exported(kind), kind in (RECURRENT, TRANSFORMER)
    first, second = steps_in(bundle)[:2]
    calls = [first, *(x for x in spoiled(second) if isinstance(x, dict) and "obs" in x)]
    calls += [second | {"action_mask": [True]}, second | {"reward": 1.0}, second]
    script = write_script(
        site,
        f"policy = await open({js(kind)});",
        "policy.reset({ targetReturn: 3 });",
        *(f"results.push(attempt(() => policy.step({arguments(x, TYPED_ROWS)})));" for x in calls),
    )
    policy, refusals = policyport.load(bundle, "onnx" if has_memory else "wasm"), 0
    policy.reset(target_return=3)
    for call, found in zip(calls, node(script), strict=True):
        try:
            expected = policy.step(**call)
        except policyport.InputError as error:
            assert str(found).startswith("InputError: "), (error, found)
            refusals += 1
            continue
        assert isinstance(found, dict), (call, found)
        if has_memory:
            for name, value in expected.items():
                np.testing.assert_allclose(found[name], value, atol=1e-4, rtol=1e-4)
    assert 10 < refusals < len(calls) - 3


def test_errors_name_the_cause_and_the_fix(site, exported, node):
    obs = js(steps_in(exported(RECURRENT))[0]["obs"])
    expected = {
        (RECURRENT, "[1, 2]"): r"obs has shape \[2\], expected \[6\]",
        (RECURRENT, f"{obs}, {{ action_mask: [1] }}"): "Unknown option action_mask. Choose from: actionMask",
        (RECURRENT, f"{obs}, [true]"): "options must be an object",
        (RECURRENT, "new Array(6)"): "must hold numbers .* undefined",
        (MASKED, obs): r"needs action_mask. Pass \{ actionMask \}",
        (NESTED, "{ pair: [0] }"): r'lacks obs\["pair"\]\[1\]',
        (TRANSFORMER, js(steps_in(exported(TRANSFORMER))[0]["obs"])): "needs target_return.* to reset",
    }
    lines = [
        f"policy = await open({js(exported(kind).name)}); results.push(attempt(() => policy.act({given})));"
        for kind, given in expected
    ]
    for message, pattern in zip(node(write_script(site, *lines)), expected.values(), strict=True):
        assert re.search(pattern, message)


def test_returns_numbers_and_typed_arrays_that_are_the_callers_own(site, exported, node):
    first, second = (js(step["obs"]) for step in steps_in(exported(RECURRENT))[:2])
    script = write_script(
        site,
        f"const one = await open({js(RECURRENT)}), other = await open({js(RECURRENT)});",
        f"const kept = one.step({first}), copy = plain(kept);",
        f"one.act({second});",
        f"results.push(kept, copy, other.step({first}), typeof kept.action, kept.logits.constructor.name);",
    )
    kept, copy, other, *types = node(script)
    assert kept == copy == other and types == ["number", "Float32Array"]


def test_takes_infinity_where_the_module_does(site, node):
    graph = test_bad_readings.driver()
    graphs.write(graph, site / "driver", "wasm")
    _, arrays, statuses = test_bad_readings.readings(graph, 3 * len(test_bad_readings.CASES))
    parts = graph.manifest.signature.step_inputs
    steps = [{x.path[0]: arrays[x.name][row] for x in parts} for row in range(len(statuses))]
    calls = (f"results.push(attempt(() => policy.act({js(obs)})));" for obs in steps)
    results = node(write_script(site, "policy = await open('driver');", *calls))
    reference = graphs.policy(graph, site / "driver", "onnx")  # it takes only the good steps
    for obs, status, found in zip(steps, statuses, results, strict=True):
        if status:
            assert re.match(f"InputError: .*{test_bad_readings.MESSAGES[status]}", found)
        else:
            np.testing.assert_allclose(found["steer"], reference.act(obs)["steer"], atol=1e-4)


def test_odd_keys_stay_text(site, node):
    keys = ["__proto__", "length", '*/ "</script>\\ \u2028 位置', 7]
    parts = spaces.Dict({key: spaces.box((1,)) for key in keys})
    graph = graphs.graph_of(parts, parts, {}, lambda *inputs: [x + 1 for x in inputs])
    graphs.write(graph, site / "odd", "wasm")
    obs = {key: [index] for index, key in enumerate(keys)}
    script = write_script(site, f"results.push((await open('odd')).act({js(obs)}));")
    assert node(script) == [{str(key): [index + 1] for index, key in enumerate(keys)}]


def test_a_seed_fixes_noise_of_the_right_distribution(site, exported, node):
    bundle = exported(GAUSSIAN)
    obs, draws = steps_in(bundle)[0]["obs"], 4000
    script = write_script(
        site,
        "for (const seed of [1, 1, 2, undefined]) {",
        f"  policy = await open({js(GAUSSIAN)}, {{ seed }});",
        f"  results.push(Array.from({{ length: {draws} }}, () => policy.act({js(obs)})));",
        "}",
        f"results.push(policy.act({js(obs)}, {{ deterministic: true }}));",
    )
    first, again, other, unseeded, mode = node(script)
    assert first == again != other
    policy = policyport.load(bundle, seed=0)
    np.testing.assert_allclose(mode, policy.predict(obs, deterministic=True)[0], atol=1e-5)
    expected = policy.predict(np.tile(obs, (10 * draws, 1)))[0]
    for found in (first, unseeded):
        for level in np.quantile(expected, [0.1, 0.3, 0.5, 0.7, 0.9], axis=0):
            below = (np.mean(np.less(x, level + 1e-6), axis=0) for x in (found, expected))
            np.testing.assert_allclose(*below, atol=0.05)  # six standard errors


def test_loads_a_module_from_elsewhere(site, exported, chromium):
    obs = js(steps_in(exported(RECURRENT))[0]["obs"])
    address, loader = js(f"{RECURRENT}/wasm/policy.wasm"), js(exported(CNN).name)
    script = write_script(
        site,
        f"results.push((await open({js(RECURRENT)})).step({obs}));",
        f"const bytes = await (await fetch({address})).arrayBuffer(), response = fetch({address});",
        f"for (const wasm of [{address}, bytes, response, await WebAssembly.compile(bytes)])",
        f"  results.push((await open({loader}, {{ wasm }})).step({obs}));",
        f"results.push(await open({loader}, {{ wasm: 'absent.wasm' }}).catch(String));",
        f"results.push(await open({loader}, {{ wasm: 'script.html' }}).catch(String));",
    )
    beside, *others, absent, page = chromium(script)
    assert others == [beside] * 4 and "absent.wasm answered 404" in absent
    assert "script.html is no WebAssembly module. If a bundler left" in page


def test_the_page_runs_every_kind(site, exported, chromium):
    script = write_script(
        site,
        f"for (const name of {js([exported(kind).name for kind in KINDS])}) {{",
        "  const frame = document.body.appendChild(document.createElement('iframe'));",
        "  frame.src = `${name}/wasm/index.html`;",
        "  const element = (id) => frame.contentDocument.getElementById(id);",
        "  while (!element('outputs')?.textContent) await new Promise((wake) => setTimeout(wake, 10));",
        "  const shown = () => ['status', 'outputs'].map((id) => element(id).textContent);",
        "  const click = (id) => (element(id).click(), shown());",
        "  const [, acted, , again] = ['randomise', 'act', 'reset', 'act'].map(click);",
        "  element('inputs').value = '{\"obs\": null}';",
        "  results.push([acted, again, click('act')]);",
        "}",
    )
    for acted, again, refused in chromium(script):
        assert [x[0][-1] for x in (acted, again, refused)] == ["2", "1", "1"]
        assert '"action"' in acted[1] and '"action"' in again[1] and "obs" in refused[1]


@pytest.mark.parametrize("kind", KINDS)
def test_the_reports_snippet_runs(kind, exported, node):
    bundle = exported(kind)
    code = re.search("<h3>wasm</h3><pre>(.*?)</pre>", (bundle / "report.html").read_text(), re.S)[1]
    script = bundle / "main.mjs"
    script.write_text(f"{html.unescape(code)}export default () => 'acted';\n")
    assert node(script) == "acted"


@pytest.mark.skipif(not shutil.which("tsc"), reason="tsc is not installed")
def test_the_types_take_right_calls_and_refuse_wrong_ones(site, exported):
    lines = []
    for index, kind in enumerate(KINDS):
        step = steps_in(exported(kind))[0]
        lines += [
            f'import * as module{index} from "./{kind}/wasm/policy.mjs";',
            f"const policy{index} = await module{index}.load({{ seed: 1 }});",
            f"policy{index}.act({arguments(step)});",
            "// @ts-expect-error",
            f"policy{index}.act('text');",
        ]
    masked, recurrent = (f"policy{KINDS.index(kind)}" for kind in (MASKED, RECURRENT))
    lines += [
        f"const action: number = {recurrent}.act(new Float32Array(6));",
        f"const logits: Float32Array = {recurrent}.step([0]).logits;",
        f"const choices: Int32Array = {masked}.act([0], {{ actionMask: [true] }});",
        "// @ts-expect-error",
        f"{masked}.act([0]);",
    ]
    (site / "main.mts").write_text("\n".join(lines))
    flags = "--noEmit", "--strict", "--module", "nodenext", "--target", "es2022", "--lib", "es2022"
    done = subprocess.run(["tsc", *flags, "main.mts"], cwd=site, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
