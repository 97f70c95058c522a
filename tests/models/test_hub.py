"""Hub ids, against a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.models.configs import LLAMA

pytestmark = pytest.mark.slow

BODY = json.dumps(LLAMA).encode()
ERRORS = {
    "gated": (401, "GatedRepo"),
    "unknown": (404, "RepoNotFound"),
    "forbidden": (403, None),
    "bare": (404, "EntryNotFound"),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        repository = self.path.removeprefix("/owner/").partition("/")[0]
        status, error = (200, None) if repository == "small" else ERRORS.get(repository, (404, ""))
        self.send_response(status)
        if error:
            self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha1(BODY).hexdigest()}"')
        self.send_header("Content-Length", str(len(BODY)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if not self.server.hangs_up:
            self.wfile.write(BODY)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(bench):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        server.hangs_up = False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        kept = {k: v for k, v in bench.env.items() if not k.startswith(("HF_", "HUGGING"))}
        bench.env = {k: v for k, v in kept.items() if not k.lower().endswith("_proxy")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(bench.folder / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        yield server
        server.shutdown()


def test_a_config_is_downloaded_once(bench, hub):
    first = bench("model", "owner/small", "--json").json
    assert first["model"]["ffn"] == 56
    assert "/owner/small/resolve/main/config.json" in hub.requests
    hub.requests.clear()
    assert bench("model", "owner/small", "--json").json == first
    assert not hub.requests


@pytest.mark.full
def test_a_download_that_breaks_is_named_and_can_be_tried_again(bench, hub):
    hub.hangs_up = True
    said = " ".join(bench("model", "owner/small", code=2).stderr.split())
    assert "cannot download config.json of owner/small" in said
    hub.hangs_up = False
    assert bench("model", "owner/small", "--json").json["model"]["ffn"] == 56


@pytest.mark.parametrize(
    ("name", "env", "message"),
    [
        ("owner/gated", {}, "owner/gated is gated"),
        ("owner/unknown", {}, "neither a path here nor a repository"),
        ("owner/forbidden", {}, "the Hub answers 403"),
        ("owner/bare", {}, "has no config.json"),
        ("owner/small", {"HF_HUB_OFFLINE": "1"}, "the Hub cannot be reached"),
    ],
)
def test_refusals(bench, hub, name, env, message):
    assert message in bench("model", name, env=env, code=2).stderr
