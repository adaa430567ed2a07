"""Synthetic rows: made up here in the shapes that the makers' code reads and writes. None is from a data set."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from appliance.tasks.loading import TaskSource


def git_diff(path, old="a", new="b"):
    return f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-{old}\n+{new}\n"


def swe_row(repo="getmoto/moto", number=1, **columns):
    return {
        "instance_id": f"{repo.replace('/', '__')}-{number}",
        "repo": repo,
        "base_commit": "a" * 40,
        "version": "5.0",
        "problem_statement": "It is broken.",
        "patch": git_diff("lib.py"),
        "test_patch": git_diff("tests/test_lib.py"),
        "FAIL_TO_PASS": ["tests/test_lib.py::test_new"],
        "PASS_TO_PASS": ["tests/test_lib.py::test_old"],
    } | columns


def rebench_row(**config):
    config = {"test_cmd": "pytest -rA", "log_parser": "parse_log_pytest", "install": "pip install -e .[dev]"} | config
    return swe_row("Some/Lib", install_config=config, docker_image=None)


def smith_row(repo="some__lib", **columns):
    return {
        "instance_id": f"{repo}.0123abcd.func_basic__x1",
        "repo": f"swesmith/{repo}.0123abcd",
        "image_name": f"jyangballin/swesmith.x86_64.{repo.replace('__', '_1776_')}.0123abcd",
        "problem_statement": "It is broken.",
        "patch": git_diff("lib/core.py"),
        "FAIL_TO_PASS": ["tests/test_b.py::test_new"],
        "PASS_TO_PASS": ["tests/test_a.py::test_old"],
    } | columns


def r2e_file(path, lines, old_length=None, new_length=None, **more):
    kinds = {" ": "context", "+": "added", "-": "deleted", "\\": "note"}
    hunk = {
        "descriptor": {
            "old_range": {"start": int(old_length != 0), "length": old_length},
            "new_range": {"start": 1, "length": new_length},
            "section": "",
        },
        "line_group": {"all_lines": [{"content": line[1:], "type": kinds[line[0]]} for line in lines]},
    }
    names = {"minus_file": {"path": f"a/{path}"}, "plus_file": {"path": f"b/{path}"}}
    return {"header": {"file": {"path": path}}, "hunks": [hunk]} | names | more


def r2e_row(files=None, **columns):
    expected = {"\x1b[1mT.test_new\x1b[0m": "PASSED", "test_net - OSError": "FAILED", "": "ERROR"}
    return {
        "repo_name": "lib",
        "commit_hash": "f" * 40,
        "docker_image": f"namanjain12/lib_final:{'f' * 40}",
        "problem_statement": "[ISSUE]\nIt is broken.\n[/ISSUE]",
        "prompt": "Write an issue for this diff.",
        "expected_output_json": json.dumps(expected),
        "parsed_commit_content": json.dumps({"file_diffs": files or [r2e_file("lib.py", ["-a", "+b"])]}),
    } | columns


def uni_agent_row(inner, setup):
    tools = {"env": {"deployment": {"image": "mirror/x:1"}, "post_setup_cmd": setup}, "reward": {"metadata": inner}}
    prompt = [{"role": "system", "content": "Be good."}, {"role": "user", "content": "From the prompt."}]
    return {"prompt": prompt, "extra_info": {"tools_kwargs": tools}}


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), sink, **options)
    return sink.getvalue().to_pybytes()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def source_of(folder, *rows, format_name="auto"):
    return TaskSource(write(folder, {"synthetic.jsonl": jsonl(rows)}) / "synthetic.jsonl", format_name)
