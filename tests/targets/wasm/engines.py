"""Running a JavaScript module in Node, and in a headless browser from a static server on loopback."""

import json
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NODE = shutil.which("node")
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
)
FIREFOX = next(filter(None, map(shutil.which, ("firefox", "firefox-esr"))), None)
_FIREFOX_PREFERENCES = """
user_pref("network.dns.disabled", true);
user_pref("network.trr.mode", 5);
user_pref("network.proxy.type", 0);
user_pref("network.captive-portal-service.enabled", false);
user_pref("network.connectivity-service.enabled", false);
"""  # so that it reaches nothing but the page
_PAGE = """<!doctype html><body><script type="module">
const outcome = await import("./%s").then((script) => script.default()).then(
  (result) => ({ result }), (error) => ({ error: error.stack ?? `${error}` }));
await fetch("/", { method: "POST", body: JSON.stringify(outcome) });
</script>"""


def run_in_node(script, timeout=120):
    """Call the default export of the module `script`, and return its result."""
    main = "import(process.argv[1]).then((x) => x.default()).then((x) => console.log(JSON.stringify(x)))"
    command = [NODE, "-e", main, script.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
    if done.returncode != 0:
        raise RuntimeError(done.stderr[-3000:])
    return json.loads(done.stdout.rstrip().rpartition("\n")[2])


def _chromium(profile):
    return [CHROMIUM, *_FLAGS, f"--user-data-dir={profile}"]


def _firefox(profile):
    (Path(profile) / "user.js").write_text(_FIREFOX_PREFERENCES)
    return [FIREFOX, "--headless", "--no-remote", "--profile", profile]


def _run_in_browser(browser_command, script, timeout=120, precise_clock=False):
    """Call the default export of the module `script`, whose folder is served, and return its result."""
    outcomes = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            outcomes.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def end_headers(self):
            if precise_clock:  # only an isolated page may tell times under 0.1 ms apart
                self.send_header("Cross-Origin-Opener-Policy", "same-origin")
                self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
            super().end_headers()

        def log_message(self, *_):
            pass

    page = script.with_suffix(".html")
    page.write_text(_PAGE % script.name)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=script.parent)) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/{page.name}"
        command = [*browser_command(profile), address]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as browser:
            try:
                outcome = outcomes.get(timeout=timeout)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()
    if "error" in outcome:
        raise RuntimeError(outcome["error"])
    return outcome["result"]


run_in_chromium = partial(_run_in_browser, _chromium)
run_in_firefox = partial(_run_in_browser, _firefox)
