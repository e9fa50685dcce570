"""Writing the JavaScript that a user would, and judging what it returns."""

import json

import numpy as np

from tests.support import assert_same_action, manifest_of, steps_of

FORMS = PLAIN, TYPED_ROWS, TYPED_AND_FLAT = range(3)
_OPTIONS = {"action_mask": "actionMask", "reward": "reward"}
_PRELUDE = """
const plain = (all) => JSON.parse(JSON.stringify(all, (_, x) => (ArrayBuffer.isView(x) ? [...x] : x)));
const attempt = (call) => { try { return call(); } catch (error) { return `${error}`; } };
const draws = [], random = Math.random;
Math.random = () => draws.shift() ?? random();
const open = async (name, options) => (await import(`./${name}/wasm/policy.mjs`)).load(options);
"""


def write_script(folder, *lines):
    """A module whose default export runs `lines`, which push their results on `results`."""
    script = folder / "script.mjs"
    body = "\n".join(["const results = [];", "let policy;", *lines, "return plain(results);"])
    script.write_text(f"{_PRELUDE}export default async () => {{\n{body}\n}};\n")
    return script


def js(value, form=PLAIN):
    """`value` as an expression, with each numpy array in the form `form`."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"[{json.dumps(key)}]: {js(x, form)}" for key, x in value.items()) + "}"
    if isinstance(value, tuple):
        return "[" + ", ".join(js(part, form) for part in value) + "]"
    if form == PLAIN or not isinstance(value, np.ndarray) or not value.ndim:
        return json.dumps(value, default=lambda array: array.tolist())
    if form == TYPED_ROWS and value.ndim > 1:
        return js(tuple(value), form)
    if value.dtype == np.int64:
        return f"BigInt64Array.from({value.ravel().tolist()}, BigInt)"
    kind = "uint8" if value.dtype == bool else value.dtype.name
    return f"new {kind.capitalize()}Array({js(value.ravel())})"


def arguments(step, form=PLAIN):
    """What `act` takes in JavaScript, for the keywords that it takes in Python."""
    options = {_OPTIONS[key]: value for key, value in step.items() if key != "obs"}
    return f"{js(step['obs'], form)}, {js(options, form)}"


def replay(bundle, count):
    """The lines that take the trace's first steps with its own noise, with arrays of each kind in turn."""
    manifest, trace = manifest_of(bundle), dict(np.load(bundle / "trace.npz"))
    inputs = manifest["signature"]["inputs"]
    lines = [f"policy = await open({js(bundle.name)});", "results.push([]);"]
    for index, step in enumerate(steps_of(manifest, trace)[:count]):
        if trace["episode_start"][index]:
            aim = trace["target_return"][index] if "target_return" in trace else None
            lines.append(f"policy.reset({{ targetReturn: {js(aim)} }});")
        draws = [_draws(x["noise"], trace[x["name"]][index]) for x in inputs if x["role"] == "noise"]
        lines.append(f"draws.push(...{js(np.concatenate([[], *draws]))});")
        lines.append(f"results.at(-1).push(policy.step({arguments(step, FORMS[index % len(FORMS)])}));")
    return lines


def _draws(kind, noise):
    """What Math.random must return to give `noise`."""
    noise = noise.ravel().astype(float)
    if kind == "uniform":
        return noise
    return np.stack([-np.expm1(-(noise**2) / 2), (noise < 0) / 2], axis=1).ravel()


def assert_replayed(bundle, steps):
    trace = dict(np.load(bundle / "trace.npz"))
    assert steps
    for spec in manifest_of(bundle)["signature"]["outputs"]:
        if spec["role"] == "next_state":
            continue
        found = steps
        for key in ("action", *spec["path"]) if spec["role"] == "action" else (spec["name"],):
            found = [x[str(key) if isinstance(x, dict) else key] for x in found]
        expected = trace[spec["name"]][: len(steps)]
        flat = expected.reshape(len(steps), -1) if spec["shape"] else expected
        assert_same_action(np.array(found, spec["dtype"]), flat)
