import pytest

from appliance.doctor.report import write_report
from appliance.doctor.secrets import without_secrets
from appliance.doctor.smoke_run import SmokeRun, smoke_recipe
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
    smoke_run = SmokeRun(smoke_recipe(None, []), RunFolder(tmp_path), print)
    lines = ["INFO The stack:", "  torch 2.11.0", "  sglang 0.5.15", *["INFO noise"] * 500, f"got {SECRET * 300}"]
    smoke_run.folder.log("supervisor").write_text("\n".join(lines))
    report = write_report(smoke_run).read_text()
    assert "    torch 2.11.0\n    sglang 0.5.15\n" in report and report.count("noise") == 199
    assert "got [removed]" in report and SECRET not in report


@pytest.mark.parametrize(
    ("name", "value", "logged"),
    [
        ("APPLIANCE_WEBHOOK", "https://chat.example/api/hooks/12/{}", "Max retries with url: /api/hooks/12/{}"),
        ("APPLIANCE_CONDA_FORGE", "https://conda.example/t/{}/main", "GET https://conda.example/t/{}/main/a.conda"),
        ("HF_SOMETHING_NEW", "licence-{}", "refused licence-{}"),
        ("https_proxy", "{}@proxy.example:3128", "no route to {}@proxy.example:3128"),
    ],
)
def test_a_report_shows_only_the_values_that_are_known_to_be_harmless(tmp_path, monkeypatch, name, value, logged):
    monkeypatch.setenv(name, value.format(SECRET))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    smoke_run = SmokeRun(smoke_recipe(None, []), RunFolder(tmp_path), print)
    smoke_run.folder.log("trainer").write_text(logged.format(SECRET))
    report = write_report(smoke_run).read_text()
    assert f"{name}=[removed]\n" in report and "CUDA_VISIBLE_DEVICES=2,3\n" in report and SECRET not in report


def test_a_report_has_no_secret_of_the_recipe_or_of_an_address_in_a_log(tmp_path):
    words = ["agent.name=command", f"agent.command=agent -k {SECRET}", f"sandbox.swerex=https://rex.example/{SECRET}"]
    smoke_run = SmokeRun(smoke_recipe(None, words), RunFolder(tmp_path), print)
    smoke_run.folder.log("trainer").write_text(f"Cannot fetch https://cdn.example:8443/file?ticket={SECRET}.")
    report = write_report(smoke_run).read_text()
    assert "https://cdn.example:8443/[removed]." in report and "rex.example" in report and SECRET not in report
