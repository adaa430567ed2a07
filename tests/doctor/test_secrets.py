import pytest

from appliance.doctor.report import write_report
from appliance.doctor.secrets import without_secrets
from appliance.doctor.trial import Trial, trial_recipe
from appliance.store.folder import RunFolder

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


def test_a_report_keeps_the_stack_s_versions_and_cuts_no_secret_in_half(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET * 300)
    trial = Trial(trial_recipe(None, []), RunFolder(tmp_path), print)
    lines = ["INFO The stack:", "  torch 2.11.0", "  sglang 0.5.15", *["INFO noise"] * 500, f"got {SECRET * 300}"]
    trial.folder.log("supervisor").write_text("\n".join(lines))
    report = write_report(trial).read_text()
    assert "    torch 2.11.0\n    sglang 0.5.15\n" in report and report.count("noise") == 199
    assert "got [removed]" in report and SECRET not in report
