import json

import pytest

from appliance.errors import UserError
from appliance.tasks.loading import load_tasks
from tests.support.tasks import row, write_rows


def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path):
    rows = [row(tmp_path, problem_statement="a\u2028b"), row(tmp_path, instance_id="two")]
    clean = load_tasks(path := write_rows(tmp_path, rows))
    rows[1] |= {"FAIL_TO_PASS": json.dumps(rows[1]["FAIL_TO_PASS"]), "image": None, "hints_text": "other column"}
    path.write_bytes("\r\n \r\n".join(json.dumps(each, ensure_ascii=False) for each in rows).encode("utf-8-sig"))
    assert load_tasks(path) == clean
    assert clean[0].repo_path == tmp_path / "repo"


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"FAIL_TO_PASS": []}, "FAIL_TO_PASS"),
        ({"FAIL_TO_PASS": "[broken"}, "FAIL_TO_PASS"),
        ({"test_command": None}, "test_command"),
        ({"repo_path": "absent"}, "not a folder"),
        ({"image": "python"}, "exactly one of"),
        ({"instance_id": "mean-1"}, "also on line 1"),
        ({"Install-Command": "true"}, "install_command"),
        ({"format_version": 2}, "format_version"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, columns, expected):
    path = write_rows(tmp_path, [row(tmp_path), row(tmp_path, instance_id="two") | columns])
    with pytest.raises(UserError, match=f"tasks.jsonl, line 2: .*\n?.*{expected}"):
        load_tasks(path)


@pytest.mark.parametrize(
    ("data", "expected"),
    [(b"", "no task"), (b"[1]", "not a JSON object"), (b"[" * 100_000, "not valid JSON"), (b"\n\xe9", "line 2.*UTF-8")],
)
def test_a_bad_file_is_refused(tmp_path, data, expected):
    (tmp_path / "tasks.jsonl").write_bytes(data)
    with pytest.raises(UserError, match=expected):
        load_tasks(tmp_path / "tasks.jsonl")


def test_a_format_can_be_named_by_import_path(tmp_path):
    path = write_rows(tmp_path, [row(tmp_path)])
    assert load_tasks(path, "appliance.tasks.formats.own_format:OwnFormat") == load_tasks(path)
    with pytest.raises(UserError, match="does not load"):
        load_tasks(path, "no.such:Format")
