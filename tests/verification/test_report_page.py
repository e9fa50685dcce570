import html
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch

import policyport
from policyport.bundle.reading import open_bundle
from policyport.contract.facts import KnownFact, Origin
from policyport.verification.html import render
from policyport.verification.report import Report
from policyport.workflows.checking import new_report
from tests.policies.modules import Recurrent
from tests.support import AVAILABLE, HAS_COMPILER, STORED_BUNDLE

NAME = "<script>alert('x')</script>"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    options = {"obs_shape": (5,), "example_state": torch.zeros(2, 8), "rename": {"action": NAME}}
    policyport.export(Recurrent(torch.nn.GRU), folder, to=AVAILABLE, **options)
    return folder


def snippet(bundle, target):
    return html.unescape(
        re.search(f"<h3>{target}</h3><pre>(.*?)</pre>", (bundle / "report.html").read_text(), re.S)[1]
    )


def test_both_reports_list_each_fact_with_its_origin():
    with open_bundle(STORED_BUNDLE) as stored:
        manifest = replace(stored.manifest, facts=(KnownFact("activation", "elu", Origin.FILES, NAME),))
    report = new_report(manifest, 1e-4)
    assert report.to_json()["facts"] == manifest.to_json()["facts"]
    assert Report.from_json(report.to_json()).facts == list(manifest.facts)
    row = "".join(f"<td>{cell}</td>" for cell in ("activation", "elu", "files", NAME))
    assert row in html.unescape(render(report, manifest)) and NAME not in render(report, manifest)


class TestThePage:
    def test_is_self_contained_and_names_stay_text(self, bundle):
        tags, parser = [], HTMLParser()
        parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
        page = (bundle / "report.html").read_text()
        parser.feed(page)
        assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & set(attributes)]
        assert [tag for tag, _ in tags].count("polyline") == len(AVAILABLE)
        assert NAME not in page and NAME in html.unescape(page)
        assert "Verified: onnx, tflite" in page

    @pytest.mark.parametrize("target", ["onnx", "tflite", "savedmodel"])
    def test_python_snippet_runs(self, bundle, target, monkeypatch):
        monkeypatch.chdir(bundle)
        printed = []
        exec(snippet(bundle, target), {"print": printed.append})
        expected = Recurrent(torch.nn.GRU)(torch.zeros(1, 5), None)[0]
        assert list(map(float, printed[0][0])) == pytest.approx(expected[0].tolist(), abs=1e-5)

    @pytest.mark.skipif(not HAS_COMPILER or sys.platform == "win32", reason="needs a C compiler")
    def test_c_snippet_builds_as_it_says(self, bundle):
        code = snippet(bundle, "c")
        (bundle / "main.c").write_text(code)
        subprocess.run(re.match(r"/\* (.*) \*/", code)[1].split(), cwd=bundle, check=True)
        assert subprocess.run([bundle / "a.out"], check=False).returncode == 0
