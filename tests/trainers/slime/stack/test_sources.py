import base64
import logging
import os
import shutil
import subprocess
import threading
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import psutil
import pytest

from appliance.errors import InfraError, UserError
from appliance.trainers.slime.stack.preinstalled import Preinstalled
from appliance.trainers.slime.stack.stack import Stack
from tests.trainers.slime.stack.small import HALF, ORIGINAL, PATCHED, contents, evaluate, quiet, write

PATCHES_SEEN = "import slime, megatron.core as m, sglang.server as s, sglang.sync.new as n; print(m.c, s.c, n.d)"
WHERE = "import sglang; print(sglang.__file__)"


def test_pinned_and_patched_sources_come_first_and_the_installation_is_untouched(stack, site):
    write(site, {"slime/__init__.py": "raise ImportError", "megatron/core/__init__.py": "raise ImportError"})
    before = contents(site)
    stack.ensure(quiet)
    assert evaluate(stack, PATCHES_SEEN) == ["patched patched 4"]
    assert not (stack.slime / "later").exists()
    assert contents(site) == before
    assert list(stack.slime.parent.glob("sglang-*/sglang/kernels/add.cu"))


def test_a_second_time_needs_no_repository_and_changes_nothing(stack, state, monkeypatch):
    def files():
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in (state / "stack").rglob("*.py")}

    stack.ensure(quiet)
    before = files()
    monkeypatch.setenv("APPLIANCE_SLIME_URL", "/nonexistent")
    monkeypatch.setenv("APPLIANCE_MEGATRON_URL", "/nonexistent")
    stack.ensure(quiet)
    assert files() == before


def test_an_interruption_at_any_step_is_made_good(stack, state):
    steps = []
    stack.ensure(lambda detail, *_: steps.append(detail))
    whole = contents(state / "stack")
    assert len(steps) >= 7
    for last in range(len(steps)):
        shutil.rmtree(state / "stack")
        calls = count()

        def interrupting(*_, calls=calls, last=last):
            if next(calls) == last:
                raise KeyboardInterrupt

        try:
            stack.ensure(interrupting)
        except KeyboardInterrupt:
            stack.ensure(quiet)
        assert contents(state / "stack") == whole


@pytest.mark.parametrize(
    ("files", "copied"),
    [
        ({"server.py": PATCHED, "sync/new.py": "d = 4\n"}, False),
        ({"server.py": PATCHED + "e = 5\n", "sync/new.py": "d = 4  # Another edition.\n"}, False),
        ({"server.py": HALF}, True),
    ],
)
def test_patches_that_are_there_are_recognised(stack, site, files, copied):
    stack.ensure(quiet)
    write(site / "sglang", files)
    stack.ensure(quiet)
    assert evaluate(stack, PATCHES_SEEN) == ["patched patched 4"]
    assert evaluate(stack, WHERE)[0].startswith(str(site)) != copied


def test_an_sglang_that_is_missing_or_does_not_fit_is_refused(stack, site):
    write(site, {"sglang/server.py": ORIGINAL.replace("b = 2", "b = 20")})
    with pytest.raises(UserError, match=r"(?s)do not fit.*first\.patch.*server\.py.*APPLIANCE_STACK_PYTHON"):
        stack.ensure(quiet)
    shutil.rmtree(site / "sglang")
    with pytest.raises(UserError, match="has no SGLang"):
        stack.ensure(quiet)


def test_the_users_git_settings_reach_the_fetch_and_not_the_files(stack, state, pins, tmp_path, monkeypatch):
    settings = f'[core]\nautocrlf = true\n[url "{pins.slime.url}"]\ninsteadOf = /elsewhere\n'
    (tmp_path / "gitconfig").write_text(settings)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("APPLIANCE_SLIME_URL", "/elsewhere")
    monkeypatch.chdir(os.path.dirname(pins.megatron.url))
    monkeypatch.setenv("APPLIANCE_MEGATRON_URL", "megatron")
    subprocess.run(["git", "init", "-q", state], check=True)  # Some keep their home folder in git.
    stack.ensure(quiet)
    assert (stack.megatron / "megatron/core/__init__.py").read_bytes() == PATCHED.encode()
    assert evaluate(stack, PATCHES_SEEN) == ["patched patched 4"]


def test_a_repository_without_the_commit_is_named_with_the_repair(stack, pins, monkeypatch):
    monkeypatch.setenv("APPLIANCE_MEGATRON_URL", pins.slime.url)
    with pytest.raises(InfraError, match=f"(?s)Fetching Megatron-LM.*APPLIANCE_MEGATRON_URL.*{pins.megatron.commit}"):
        stack.ensure(quiet)
    assert not stack.megatron.exists()


def test_a_mirrors_password_reaches_only_the_mirror(stack, state, pins, monkeypatch, caplog):
    seen, secret = [], uuid.uuid4().hex

    class Mirror(SimpleHTTPRequestHandler):
        log_message = quiet

        def do_GET(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(f'me:a@{secret}'.encode()).decode()}":
                seen.extend(each.info["cmdline"] for each in psutil.process_iter(["cmdline"]))
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="mirror"')
            return self.end_headers()

    caplog.set_level(logging.INFO)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Mirror, directory=pins.slime.url)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        place = f"127.0.0.1:{server.server_port}/.git"
        monkeypatch.setenv("APPLIANCE_SLIME_URL", f"http://me:wrong{secret}@{place}")
        with pytest.raises(InfraError, match="Authentication failed") as refused:
            stack.ensure(seen.append)
        monkeypatch.setenv("APPLIANCE_SLIME_URL", f"http://me:a%40{secret}@{place}")
        stack.ensure(seen.append)
        server.shutdown()
    assert (stack.slime / "slime/__init__.py").exists()
    assert place in caplog.text
    assert secret not in f"{seen} {refused.value} {caplog.text} {contents(state / 'stack')}"


def test_the_key_follows_the_pins(stack, pins):
    other = pins.model_copy(update={"slime": pins.megatron})
    assert Stack(stack.provider, pins).key == stack.key != Stack(stack.provider, other).key
    assert Stack(stack.provider, other).megatron != stack.megatron
    assert Stack(Preinstalled(None), pins).key != stack.key
