import pytest

from appliance.errors import TaskError
from appliance.sandbox.images.reference import parse_reference

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("text", "full", "loopback"),
    [
        ("python:3", "docker.io/library/python:3", False),
        ("index.docker.io/python", "docker.io/library/python:latest", False),
        ("me/sweb.eval.x86_64.a_s_b-1__c", "docker.io/me/sweb.eval.x86_64.a_s_b-1__c:latest", False),
        (" docker://GHCR.io/a/b/c:V1.0\r\n", "ghcr.io/a/b/c:V1.0", False),
        (f"a/b@{DIGEST}", f"docker.io/a/b@{DIGEST}", False),
        (f"localhost/a:1@{DIGEST}", f"localhost/a:1@{DIGEST}", True),
        ("localhost:5000", "docker.io/library/localhost:5000", False),
        ("127.0.0.1:5000/a", "127.0.0.1:5000/a:latest", True),
        ("[::1]:5000/a", "[::1]:5000/a:latest", True),
        ("127.0.0.1.example.invalid/a", "127.0.0.1.example.invalid/a:latest", False),
    ],
)
def test_names_are_qualified_as_docker_does(text, full, loopback):
    reference = parse_reference(text)
    assert (str(reference), reference.loopback) == (full, loopback)
    assert parse_reference(full) == reference


@pytest.mark.parametrize(
    "text", ["", "Big/Name", "a:", "a:b:c", "a/../b", "a b", "-a", "a@sha256:12", "https://a.io/b", "a.io:99999/b"]
)
def test_invalid_names_are_refused(text):
    with pytest.raises(TaskError, match="is not an image name"):
        parse_reference(text)


def test_a_password_in_a_name_is_not_repeated():
    with pytest.raises(TaskError) as raised:
        parse_reference("me:hunter2@registry.invalid/a")
    assert "hunter2" not in str(raised.value)
