import base64
import json
import os
import traceback

import pytest

from appliance.errors import InfraError
from appliance.sandbox.images.credentials import find_credentials
from appliance.sandbox.images.reference import parse_reference


def login(text):
    return {"auth": base64.b64encode(text.encode()).decode()}


def found(reference):
    credentials = find_credentials(parse_reference(reference))
    return credentials and (credentials.user, credentials.password)


@pytest.fixture
def helper(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def write(name, script):
        program = tmp_path / f"docker-credential-{name}"
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = json.dumps({"auths": {"https://index.docker.io/v1/": login("me:pä:ss\n")}}, indent=2)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert found("python") == ("me", "pä:ss")
    assert found("other.invalid/python") is None
    assert "pä:ss" not in repr(find_credentials(parse_reference("python")))


def test_the_most_specific_login_of_podman_wins_and_docker_is_next(tmp_path, docker_config):
    docker_config(auths={"r.invalid": login("docker:1"), "s.invalid": {"username": "plain", "password": "2"}})
    auths = {"r.invalid": login("host:3"), "r.invalid/team": login("team:4"), "s.invalid": {}}
    (tmp_path / "auth.json").write_text(json.dumps({"auths": auths}))
    assert found("r.invalid/team/a") == ("team", "4")
    assert found("r.invalid/teams/a") == ("host", "3")
    assert found("s.invalid/a") == ("plain", "2")
    assert found("r.invalid:5000/a") is None


def test_helpers_are_asked_by_registry_and_then_the_store(helper, docker_config):
    helper("own", """printf '{"Username": "own", "Secret": "%s"}' "$(cat)" """)
    helper("store", "echo credentials not found in native keychain; exit 1")
    helpers = {"r.invalid": "own", "https://index.docker.io/v1/": "own"}
    docker_config(credHelpers=helpers, credsStore="store", auths={"t.invalid": login("file:1")})
    assert found("r.invalid/a") == ("own", "r.invalid")
    assert found("python") == ("own", "https://index.docker.io/v1/")
    assert found("s.invalid/a") is None
    assert found("t.invalid/a") == ("file", "1")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"auths":\n{"r.invalid": hunter2', "line 2"),
        ('{"auths": {"r.invalid": "hunter2"}}', "does not have the form"),
        ('{"auths": {"r.invalid": {"auth": "hunter2"}}}', "not USER:PASSWORD"),
        ('{"credsStore": "garbled"}', "cannot be read"),
        ('{"credsStore": "failing"}', "status 3"),
        ('{"credsStore": "not-installed"}', "cannot be run"),
    ],
)
def test_broken_credentials_are_explained_but_not_quoted(tmp_path, helper, text, problem):
    helper("garbled", "echo hunter2")
    helper("failing", "echo hunter2 >&2; exit 3")
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InfraError, match=problem) as raised:
        found("r.invalid/a")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
