import hashlib
import io
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from appliance.errors import InfraError
from appliance.install.download import Checksum, download
from appliance.utils import retry

BODY = b"a package" * 100
CHECKSUM = Checksum("sha256", hashlib.sha256(BODY).digest())


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0.001)


@contextmanager
def serving(answers):
    """A server that takes a status and a body from `answers` for each request, and always promises all of BODY."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answers.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(len(BODY)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/package"
        finally:
            server.shutdown()


def test_a_busy_server_and_a_cut_transfer_are_tried_again():
    file = io.BytesIO()
    with serving([(503, b""), (200, BODY[:100]), (200, BODY)]) as url:
        download(url, CHECKSUM, len(BODY), file, lambda *_: None)
    assert file.read() == BODY


@pytest.mark.parametrize(("status", "tries"), [(404, 1), (500, 3)])
def test_the_tries_end(status, tries):
    answers = [(status, b"")] * 5
    with serving(answers) as url, pytest.raises(InfraError, match=f"Cannot download .*{status}"):
        download(url, CHECKSUM, len(BODY), io.BytesIO(), lambda *_: None)
    assert len(answers) == 5 - tries
