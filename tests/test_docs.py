"""The manual's Python snippets run, page by page, and its links lead somewhere."""

import re
import runpy
import subprocess
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import policyport
from policyport.sources import registry
from tests.policies.modules import mlp
from tests.support import AVAILABLE, HAS_COMPILER, names_of

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# These need another interpreter, a server or a checkpoint, and have tests of their own.
ELSEWHERE = {"tf-agents.md", "serving.md", "architecture.md"}


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def cartpole(*to, **options):
    def prepare():
        if "c" in to and not HAS_COMPILER:
            pytest.skip("needs a C compiler")
        policyport.export(mlp(4, 8, 2), "out", obs_shape=(4,), head="argmax", to=to, **options)
        return {"obs": np.zeros(4, "f4")}

    return prepare


def decision_transformer():
    from tests.policies.decision_transformer import SMALL, transformer

    policyport.export(transformer(**SMALL), "out", context=3, return_scale=1000, normalizer=False)
    env = gymnasium.make("Pendulum-v1")
    return {"env": env, "obs": env.reset(seed=0)[0]}


def tianshou():
    from tests.policies import all_policies

    subject = all_policies()["tianshou-ppo-normalised"](Path())
    return {"algorithm": subject.source, "training_envs": subject.options["env"]}


def training():
    rows = {"observations": np.ones((64, 4)), "actions": np.zeros(64, int), "rewards": np.ones(64)}
    return (
        cartpole("tflite", train="dqn")() | rows | {"discounts": np.zeros(64), "following": np.ones((64, 4))}
    )


# What each page takes for granted: the files in the working folder, and the names that it does not define.
SETTINGS = {
    "README.md": cartpole(),
    "c.md": cartpole("c"),
    "wasm.md": cartpole("wasm"),
    "tflite.md": cartpole("tflite"),
    "savedmodel.md": cartpole("savedmodel"),
    "decision-transformer.md": decision_transformer,
    "tianshou.md": tianshou,
    "training.md": training,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if snippets(p) and p.name not in ELSEWHERE], ids=lambda p: p.name
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"policyport": policyport, "__name__": __name__, **SETTINGS.get(page.name, dict)()}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), names)
    assert (tmp_path / "out/policy.json").exists()


def test_the_example_source_gets_memory_sampling_and_every_target(tmp_path, monkeypatch):
    framework, source, _ = snippets(ROOT / "docs/architecture.md")
    assert len(source.splitlines()) < 100
    exec(framework + source, names := {"__name__": __name__})
    monkeypatch.setattr(registry, "SOURCES", [names["Tiny"](), *registry.SOURCES])
    torch.manual_seed(0)
    agent, file = names["TinyAgent"](3, 2), tmp_path / "agent.tiny"
    torch.save(agent.state_dict(), file)

    report = policyport.export(file, tmp_path / "out", to=AVAILABLE, sample=True)
    assert "distribution" in [check.name for check in report.checks]
    assert names_of(tmp_path / "out", "inputs") == ["obs", "state_hidden", "noise_action"]
    assert policyport.inspect(file)["kind"] == "a Tiny agent"
    for target in AVAILABLE:
        policy, state, hidden = policyport.load(tmp_path / "out", target), None, None
        for obs in np.random.default_rng(0).normal(size=(5, 1, 3)).astype("f4"):
            action, state = policy.predict(obs, state, deterministic=True)
            expected, hidden = agent.act(obs, hidden)
            np.testing.assert_allclose(action, expected, atol=1e-5)


def test_the_example_step_gets_state_and_is_verified(tmp_path, monkeypatch):
    exec("".join(snippets(ROOT / "docs/architecture.md")), names := {"__name__": __name__})

    class Limited(names["Tiny"]):
        def load(self, thing, options):
            policy = super().load(thing, options)
            steps = [names["RateLimit"](2, 0.1), *policy.preprocessing.steps]
            return replace(policy, preprocessing=replace(policy.preprocessing, steps=steps))

    monkeypatch.setattr(registry, "SOURCES", [Limited()])
    agent, file = names["TinyAgent"](3, 2), tmp_path / "agent.tiny"
    agent.mean.bias.data = torch.tensor([50.0, -50.0])
    torch.save(agent.state_dict(), file)
    policyport.export(file, tmp_path / "out")
    assert names_of(tmp_path / "out", "inputs") == ["obs", "state_sent", "state_hidden"]
    policy = policyport.load(tmp_path / "out")
    np.testing.assert_allclose([policy.act(np.ones(3)) for _ in range(2)], [[0.1, -0.1], [0.2, -0.2]], 1e-6)
    monkeypatch.setattr(names["RateLimit"], "act", lambda step, action, state: action)
    with pytest.raises(policyport.VerificationError):
        policyport.export(file, tmp_path / "out")


def test_the_help_lists_every_fact(cli):
    shown = cli("export", "--help").stdout
    assert all(re.search(rf"\n  {name}\s", shown) for name, _ in registry.all_settings())


def test_the_reference_is_up_to_date():
    for page, text in runpy.run_path(str(ROOT / "docs/write_reference.py"))["pages"]().items():
        assert page.read_text("utf-8") == text, "run `make reference`"


def test_no_text_installs_policyport_by_its_bare_name():
    for file in (*PAGES, *ROOT.glob("src/**/*.py")):
        assert not re.search(r"pip install .?policyport(?!\S* @ )", file.read_text(encoding="utf-8")), file


def test_the_tf_agents_snippet_saves_a_folder_that_exports(side_python, tmp_path):
    agent = """
import tensorflow as tf
from tf_agents.agents import DqnAgent
from tf_agents.networks.q_network import QNetwork
from tf_agents.specs import BoundedTensorSpec
from tf_agents.trajectories import time_step_spec

obs, action = tf.TensorSpec((4,)), BoundedTensorSpec((), tf.int32, 0, 1)
agent = DqnAgent(time_step_spec(obs), action, QNetwork(obs, action), tf.keras.optimizers.Adam())
"""
    (snippet,) = snippets(ROOT / "docs/tf-agents.md")
    subprocess.run(
        [side_python("tensorflow-2.15"), "-c", agent + snippet], cwd=tmp_path, check=True, capture_output=True
    )
    assert policyport.export(tmp_path / "policy", tmp_path / "out", env="CartPole-v1").passed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
