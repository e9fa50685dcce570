import html
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch

import policyport
from tests.policies.modules import Recurrent
from tests.support import AVAILABLE, HAS_COMPILER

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
