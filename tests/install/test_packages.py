import hashlib
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from appliance.errors import InfraError
from appliance.install.packages import Checksum, fetched_package
from appliance.utils import retry

BODY = b"a package" * 100
CHECKSUM = Checksum("sha256", hashlib.sha256(BODY).hexdigest())


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0.001)


@contextmanager
def serving(answers):
    """A server that takes a status and a body from `answers` for each request, and always promises the rest of BODY."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answers.pop(0)
            start = int(self.headers.get("Range", "0").strip("bytes=-")) if status == 206 else 0
            if status == 206:
                status, body = (206 if start else 200), body[start:]
            self.send_response(status)
            self.send_header("Content-Length", str(len(BODY) - start))
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(BODY) - 1}/{len(BODY)}")
            self.end_headers()
            self.wfile.write(body)
            # The client takes what has arrived before the connection closes.
            time.sleep(0.05)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/package"
        finally:
            server.shutdown()


def fetch(url, size=0):
    with fetched_package(url, CHECKSUM, lambda *_: None, size) as file:
        return file.read_bytes()


@pytest.mark.parametrize("size", [0, len(BODY)], ids=["unknown size", "known size"])
@pytest.mark.parametrize("last", [(200, BODY), (206, BODY)], ids=["from the start", "resumed"])
def test_a_busy_server_and_a_cut_transfer_are_tried_again(state, size, last):
    with serving([(503, b""), (200, BODY[:100]), last]) as url:
        assert fetch(url, size) == BODY
    assert not list(state.glob(".download-*"))


@pytest.mark.parametrize(
    ("answer", "tries", "message"),
    [((404, b""), 1, "download .*404"), ((500, b""), 3, "download .*500"), ((200, BODY[::-1]), 2, "wrong digest")],
    ids=["missing", "broken", "damaged"],
)
def test_the_tries_end(state, answer, tries, message):
    answers = [answer] * 5
    with serving(answers) as url, pytest.raises(InfraError, match=message):
        fetch(url)
    assert len(answers) == 5 - tries
