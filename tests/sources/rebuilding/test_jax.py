"""Any JAX function as a source."""

import functools
import time

import numpy as np
import pytest

import policyport
from tests.sources.rebuilding.checks import assert_draws_alike, assert_exports, observations, play

ONE = {"obs": (5,)}
WEIGHTS = np.random.default_rng(0).normal(0, 0.3, (5, 4)).astype("f4")


@pytest.fixture
def jax():
    import jax

    return jax


def test_a_flax_module_with_a_head(jax, tmp_path):
    from flax import linen

    model, rows = (
        linen.Sequential([linen.Dense(8), linen.LayerNorm(), linen.gelu, linen.Dense(4)]),
        observations(ONE),
    )
    act = functools.partial(model.apply, model.init(jax.random.PRNGKey(0), np.zeros(5)))
    report = assert_exports(
        act, tmp_path, rows, play(rows, lambda row: act(row["obs"]).argmax()), obs_shape=5, head="argmax"
    )
    assert report.witness == ["your own module or file"]


@pytest.mark.parametrize("kind", ["one row", "a batch"])
def test_functions_of_one_row_and_of_a_batch(kind, jax, tmp_path):
    jnp, rows = jax.numpy, observations(ONE)
    act = {
        "one row": lambda x: jnp.stack([jnp.tanh(x[0] - x[3]), x.mean()]),
        "a batch": jax.jit(lambda x: jnp.stack([jnp.tanh(x[:, 0] - x[:, 3]), x.mean(1)], 1)),
    }[kind]
    answers = play(rows, lambda row: np.float32([np.tanh(row["obs"][0] - row["obs"][3]), row["obs"].mean()]))
    assert_exports(act, tmp_path, rows, answers, obs_shape=5)
    assert policyport.inspect(tmp_path)["targets"]["onnx"]["batch"] is None


def test_state(jax, tmp_path):
    def act(obs, carry):
        carry = 0.5 * carry + jax.numpy.tanh(obs["joints"] @ WEIGHTS / 8)
        return carry * obs["command"], carry

    rows, start, held = observations({"joints": (5,), "command": (1,)}), np.full(4, 2, "f4"), {}

    def step(row):
        action, held["carry"] = act(row, held.get("carry", start))
        return action

    assert_exports(act, tmp_path, rows, play(rows, step, held.clear), example=rows[0], example_state=start)


def test_categorical_draws(jax, tmp_path):
    def act(rng, obs):
        return jax.random.categorical(jax.random.split(rng)[1], obs @ WEIGHTS)

    row = {"obs": np.ones(5, "f4")}
    draws = jax.vmap(act, (0, None))(jax.random.split(jax.random.PRNGKey(0), 3000), row["obs"])
    assert_draws_alike(act, tmp_path, row, draws, obs_shape=5)


def test_refusals(jax, tmp_path):
    for act, named in (
        (lambda obs, key: jax.random.beta(key, 2.0, 3.0) * obs, "draws at random"),
        (lambda obs: obs if obs[0] > 0 else -obs, "jax.jit"),
        (lambda params, obs: obs @ params, "functools.partial"),
    ):
        with pytest.raises(policyport.InputError, match=named):
            policyport.export(act, tmp_path / "out", obs_shape=5)


def test_a_clock_or_a_counter_is_refused_only_if_it_can_change_the_action(jax, tmp_path):
    def counting(gain):
        calls = [0]

        def act(obs):
            calls[0] += 1
            return (obs @ WEIGHTS + np.float32([0, 0, 0, 1e-3]) * gain(calls[0], time.monotonic())).argmax()

        return act

    for gain, named in (
        (lambda calls, now: 0.0 if 1080 <= calls % 1440 < 1200 else 1.0, "memory in calls"),
        (lambda calls, now: 0.0 if now > 1e9 else 1.0, "clock .time.monotonic"),
        (lambda calls, now: 0.0 if np.random.rand() < 1e-9 else 1.0, "numpy.random"),
    ):
        with pytest.raises(policyport.InputError, match=named):
            policyport.export(counting(gain), tmp_path, obs_shape=5)
    assert not policyport.export(counting(lambda calls, now: 1.0), tmp_path, obs_shape=5).warnings


def test_an_op_that_cannot_be_converted_is_named_with_its_line(jax, tmp_path):
    def act(obs):
        return jax.pure_callback(np.sin, obs, obs, vmap_method="sequential")

    with pytest.raises(
        policyport.InputError, match=r"pure_callback.*test_jax\.py:\d+: return jax\.pure_callback"
    ):
        policyport.export(act, tmp_path, obs_shape=5)


def test_a_function_named_on_the_command_line(cli, tmp_path):
    (tmp_path / "policy.py").write_text("import jax.numpy as jnp\n\ndef act(obs):\n    return jnp.sin(obs)\n")
    result = cli("export", f"{tmp_path}/policy.py:act", "-o", tmp_path / "out", "--obs-shape", 2)
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(policyport.load(tmp_path / "out").act([1, 2]), np.sin([1, 2]), atol=1e-6)
