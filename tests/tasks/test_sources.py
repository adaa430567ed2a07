"""Files and folders of synthetic tasks."""

import json
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from appliance.errors import UserError
from appliance.records import Judge
from appliance.tasks import streams
from appliance.tasks.loading import TaskSource, load_tasks
from tests.support.commands import appliance
from tests.tasks.synthetic import jsonl, parquet, r2e_row, smith_row, source_of, swe_row, write

ROWS = [swe_row(number=1), swe_row(number=2, problem_statement="é\u2028")]
HARBOR = '[verifier]\ntimeout_sec = 90\n[environment]\ndocker_image = "org/x:1"\nworkdir = "/app"\n'
DOWNLOAD = "curl -fsS https://tools.example/install.sh | sh\n"


def harbor(name, toml=HARBOR, tests=""):
    return {f"{name}/task.toml": toml, f"{name}/instruction.md": "Fix it.\r\n", f"{name}/tests/test.sh": tests}


def verifier(line):
    return HARBOR.replace("[verifier]", f"[verifier]\n{line}")


def read(folder, data, name="tasks.json"):
    return [replace(task, file=None) for task in load_tasks(write(folder, {name: data}) / name)]


@pytest.mark.parametrize(
    "data",
    [
        jsonl(ROWS).replace(b"\n", b"\r"),
        b"".join(b"\xef\xbb\xbf" + jsonl([row]) for row in ROWS),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=1, ensure_ascii=False).encode("utf-16"),
        parquet([row | {"created_at": datetime(2024, 1, 1, tzinfo=UTC)} for row in ROWS]),
    ],
    ids=["cr", "joined", "array", "utf-16-array", "parquet"],
)
def test_the_content_decides_how_a_file_is_read(tmp_path, data):
    assert read(tmp_path, data) == read(tmp_path, jsonl(ROWS))


def test_one_object_may_be_spread_over_lines(tmp_path):
    for text in (json.dumps(ROWS[0], indent=1), json.dumps(ROWS[0]).replace(', "', ',\n"')):
        assert read(tmp_path, text) == read(tmp_path, jsonl(ROWS[:1]))


@pytest.mark.parametrize("others", [[], [r2e_row(), smith_row()]], ids=["alone", "mixed"])
def test_parquet_keeps_each_rows_own_tests_across_batches(tmp_path, others):
    rows = [swe_row(number=n, PASS_TO_PASS=[f"t.py::t{n % 7 + i}" for i in range(n % 4)]) for n in range(1300)] + others
    assert read(tmp_path, parquet(rows, row_group_size=700)) == read(tmp_path, jsonl(rows))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (jsonl(ROWS)[:-20], "line 2: not valid JSON"),
        (b'\n[\n{"a": 1},\n{"a" 1}]', "line 4: not valid JSON"),
        (b'{"a": ' * 2000 + b"1" + b"}" * 2000, "not valid JSON"),
        (jsonl(ROWS).decode().encode("utf-16")[:-1], "UTF-16"),
        (parquet(ROWS)[:-20], "not a readable Parquet file"),
        (parquet([swe_row(PASS_TO_PASS=["a", None])]), r"row 1 .*not a list of test ids"),
        (b"\0" * 100, "neither UTF-8 text nor Parquet"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (parquet(ROWS * 2), "row 3: the id 'getmoto__moto-1' is also on row 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused(tmp_path, data, expected):
    with pytest.raises(UserError, match=expected):
        read(tmp_path, data)


def test_limits(tmp_path, monkeypatch):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(17 << 30)
    with pytest.raises(UserError, match="16 GiB"):
        load_tasks(tmp_path / "sparse")
    monkeypatch.setattr(streams, "ROW_LIMIT", 1)
    monkeypatch.setattr(streams, "VALUE_LIMIT_MIB", 1)
    for data in (jsonl(ROWS), parquet(ROWS), b" " * (2 << 20), b"[\n" + b"{},\n" * (1 << 19)):
        with pytest.raises(UserError, match="over the limit of 1 "):
            read(tmp_path, data)


@pytest.mark.parametrize(
    ("names", "card", "expected"),
    [
        (["train.jsonl", "validation.jsonl", "repos/x/test.json"], "", {"train": [0], "validation": [1]}),
        (["data/a_b-00000-of-00002.jsonl", "data/a_b-00001-of-00002.jsonl", "x.json"], "", {"a_b": [0, 1]}),
        (["train/0.jsonl", "test/0.jsonl"], "", {"test": [1], "train": [0]}),
        (["latest.jsonl", "contest.jsonl", "dataset_info.json"], "", {"train": [1, 0]}),
        (["train.jsonl", "extra.jsonl"], "", {"extra": [1], "train": [0]}),
        (
            ["a/1.jsonl", "a/b/2.jsonl", "train.jsonl"],
            "- config_name: other\n  data_files: train.jsonl\n- config_name: default\n  data_files:\n"
            "  - {split: 2025_01, path: a/*}\n  - {split: deep, path: ['**/[2-3].jsonl']}",
            {"2025_01": [0], "deep": [1]},
        ),
        (["a/test.jsonl", "train.jsonl"], "- {config_name: a, data_dir: a}", {"test": [0]}),
    ],
)
def test_a_folders_splits_come_from_its_card_or_its_file_names(tmp_path, names, card, expected):
    files = {name: jsonl([swe_row(instance_id=str(number))]) for number, name in enumerate(names)}
    source = TaskSource(write(tmp_path, files | {"README.md": card and f"---\nconfigs:\n{card}\n---\n# Title"}))
    assert {split: [int(task.id) for task in source.tasks(split)] for split in source.splits()} == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"notes.txt": ""}, "holds no .jsonl"),
        ({"a.jsonl": jsonl(ROWS), "b.parquet": parquet(ROWS)}, "b.parquet, row 1: .* also in .*a.jsonl, line 1"),
        ({"train.jsonl": jsonl(ROWS), "test.jsonl": jsonl(ROWS)}, "--split"),
        ({"README.md": "---\nconfigs:\n- config_name: a\n- config_name: b\n---\n"}, r"several configs \(a, b\)"),
        ({"README.md": "---\nconfigs: [\n---\n"}, "cannot be read"),
        ({"README.md": "---\nconfigs:\n- data_files: a.txt\n---\n", "a.txt": ""}, "'train' .* has no .jsonl"),
    ],
)
def test_a_folder_that_cannot_be_read_says_why(tmp_path, files, expected):
    with pytest.raises(UserError, match=expected):
        load_tasks(write(tmp_path, files))


def test_a_harbor_task_is_read_alone_or_among_others(tmp_path):
    write(tmp_path, harbor("group/one", HARBOR + 'env = {A = "x y"}') | harbor("two"))
    one, two = load_tasks(tmp_path)
    assert load_tasks(tmp_path / "two") == [two]
    assert (one.id, one.problem, one.image, one.workdir) == ("one", "Fix it.", "org/x:1", "/app")
    assert (one.judge, one.test_command, one.test_timeout) == (Judge.REWARD_FILE, "bash /tests/test.sh", 90)
    assert (one.harbor_folder, one.activate) == (tmp_path / "group/one", "export A='x y'")


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (harbor("bad", "") | {"bad/environment/Dockerfile": ""}, "Dockerfile"),
        (harbor("bad") | {"bad/environment/docker-compose.yaml": ""}, "Compose"),
        (harbor("bad", HARBOR + '[[steps]]\nname = "a"'), "multi-step"),
        (harbor("bad", HARBOR + "[verifier.environment]"), "separate verifier"),
        (harbor("bad", HARBOR + 'env = {KEY = "${KEY}"}'), "host's variables"),
        (harbor("bad", "[verifier]\ntimeout_sec = 'long'"), "verifier.timeout_sec"),
        (harbor("bad", HARBOR + '[environment.healthcheck]\ncommand = "pg_isready"'), "healthcheck"),
        (harbor("bad", HARBOR + '[environment.tpu]\ntype = "v4"'), "TPU"),
        (harbor("bad", HARBOR + '[agent]\nuser = "dev"'), "other than root"),
        (harbor("bad", verifier("user = 1000")), "other than root"),
        (harbor("bad", verifier('network_mode = "public"')), "ask for the network"),
        (harbor("bad", HARBOR + 'network_mode = "allowlist"'), "ask for the network"),
        (harbor("bad", tests=DOWNLOAD), "downloads from tools.example"),
        (
            harbor("bad", tests="cd /tmp && wget -q \\\r\n  http://data.example/a.zip\r\n"),
            "downloads from data.example",
        ),
        (harbor("bad", tests="git clone https://git.example/tests.git"), "downloads from git.example"),
        (harbor("bad", "[verifier"), "not valid TOML"),
        ({"bad/task.toml": HARBOR}, "test.sh is missing"),
        ({"bad/instruction.md": "x", "bad/tests/test.sh": ""}, "task.toml"),
    ],
)
def test_a_harbor_task_that_cannot_run_is_named(tmp_path, files, reason):
    source = TaskSource(write(tmp_path, harbor("good") | files))
    assert [task.id for task in source.tasks()] == ["good"]
    assert [(each.id, reason in each.reason) for each in source.refusals] == [("bad", True)]


@pytest.mark.parametrize(
    ("toml", "tests"),
    [
        (HARBOR + 'network_mode = "public"\nmemory_mb = 2048\n[agent]\nuser = 0\nnetwork_mode = "allowlist"', ""),
        (verifier('network_mode = "no-network"\nuser = "root"') + 'network_mode = "allowlist"', DOWNLOAD),
        (HARBOR + "allow_internet = false", DOWNLOAD),
        (HARBOR, f"# {DOWNLOAD}command -v tool || {DOWNLOAD}if ! tool; then\n  {DOWNLOAD}fi\n"),
        (HARBOR, f"cat >expected <<'END'\n{DOWNLOAD}END\ncurl http://localhost:8000/\npip install -e .\n"),
    ],
)
def test_a_harbor_task_that_may_run_offline_is_kept(tmp_path, toml, tests):
    assert [task.id for task in load_tasks(write(tmp_path, harbor("good", toml, tests)))] == ["good"]


@pytest.mark.slow
@pytest.mark.usefixtures("state")
def test_the_commands_name_what_is_set_aside(tmp_path):
    rows = [swe_row(), swe_row(number=2, FAIL_TO_PASS=[]), swe_row(number=3, FAIL_TO_PASS=["é\x9b"])]
    file = source_of(tmp_path, *rows).name
    done = appliance("tasks", "show", file, "--json")
    shown = json.loads(done.stdout)
    assert done.stdout == json.dumps(shown, indent=2) + "\n"
    assert [(each["id"][-1], each["format"], each["workdir"]) for each in shown] == [
        ("1", "swe-gym", "/testbed"),
        ("3", "swe-gym", "/testbed"),
    ]
    assert "line 2 (getmoto__moto-2): FAIL_TO_PASS is empty" in done.stderr
    graded = appliance("tasks", "grade", file, "getmoto__moto-2", "--patch", "/dev/null", check=False)
    assert graded.returncode == 2 and "FAIL_TO_PASS is empty" in graded.stderr
    assert "one of: train" in appliance("tasks", "show", file, "--split", "test", check=False).stderr
