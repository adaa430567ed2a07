import pytest

from appliance.doctor.secrets import without_secrets

SECRET = "s3cr3tvalu3"


@pytest.mark.parametrize(
    "text",
    [
        "https://me:{}@proxy.example/path",
        "Authorization: Bearer {}",
        "authorization: Basic {}",
        "{{'api_key': '{}', 'other': 1}}",
        '{{\\"password\\": \\"two {}\\"}}',
        "WANDB_API_KEY={}",
        "--wandb-key {} --next",
        '"--sglang-api-key",\n    "{}",',
        "--hf-token={}",
        "https://cdn.example/file?X-Amz-Signature={}&size=1",
        "hf_{0}{0}",
        "ghp_{0}{0}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n",
    ],
)
def test_what_looks_like_a_secret_is_removed(text):
    assert SECRET not in without_secrets(text.format(SECRET))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "{}") for name in ("HF_TOKEN", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "my_pass", "GITHUB_PAT")),
        ("https_proxy", "http://me:{}@proxy.example"),
        ("DEPLOY_KEY", "first line\n{}"),
    ],
)
def test_what_the_environment_holds_is_removed_wherever_it_shows(monkeypatch, name, value):
    monkeypatch.setenv(name, value.format(f"{SECRET}+"))
    assert without_secrets(f"got {SECRET}+ and {SECRET}%2B back") == "got [removed] and [removed] back"


def test_figures_and_settings_stay(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false-ish")
    monkeypatch.setenv("USE_TOKEN", "true")
    text = "max_turn_tokens = 40, --max-tokens-per-gpu 4096 false-ish true KeyError: 'lm_head' 0.05 nats a token. Fix"
    assert without_secrets(text) == text
