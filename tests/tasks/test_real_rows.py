"""Rows of the real data sets. They are not ours to ship, so they lie beside the checkout."""

import json
import re
import shlex
from dataclasses import replace

import pytest

from appliance.errors import UserError
from appliance.records import Dialect
from appliance.tasks.loading import load_tasks
from tests.support.commands import ROOT
from tests.tasks.synthetic import jsonl, parquet

DATA = ROOT.parent / "shared/data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason=f"The real rows are not at {DATA}.")

GYM, BENCH = "xingyaoww/sweb.eval.x86_64.{}:latest", "swebench/sweb.eval.x86_64.{}:latest"
SEPARABLE = (BENCH.format("astropy_1776_astropy-12907"), "pytest -rA astropy/modeling/tests/test_separable.py")
EXPECTED = {
    "swebench-verified.nemo-metadata-wrapper.jsonl": [SEPARABLE],
    "swebench-verified.string-lists.jsonl": [
        SEPARABLE,
        (BENCH.format("astropy_1776_astropy-13033"), "pytest -rA astropy/timeseries/tests/test_sampled.py"),
        (
            BENCH.format("astropy_1776_astropy-13236"),
            "pytest -rA astropy/table/tests/test_mixin.py astropy/table/tests/test_table.py",
        ),
    ],
    "swebench-verified.real-lists.jsonl": [
        (
            BENCH.format("django_1776_django-10973"),
            "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1 dbshell.test_postgresql",
        ),
        (BENCH.format("pylint-dev_1776_pylint-4551"), "pytest -rA tests/unittest_pyreverse_writer.py"),
        (
            BENCH.format("sphinx-doc_1776_sphinx-8595"),
            "tox --current-env -epy39 -v -- tests/roots/test-ext-autodoc/target/empty_all.py "
            "tests/test_ext_autodoc_automodule.py",
        ),
        (
            BENCH.format("sympy_1776_sympy-20916"),
            "PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose "
            "sympy/printing/tests/test_conventions.py sympy/testing/quality_unicode.py",
        ),
        (BENCH.format("scikit-learn_1776_scikit-learn-14141"), "pytest -rA sklearn/utils/tests/test_show_versions.py"),
    ],
    "swegym.nemo-flat.jsonl": [
        (GYM.format(f"getmoto_s_moto-{number}"), f"pytest -n0 -rA tests/{files}")
        for number, files in [
            (7365, "test_dynamodb/test_dynamodb_update_expressions.py"),
            (6920, "test_awslambda/test_lambda_layers.py"),
            (5876, "test_cognitoidp/test_cognitoidp_exceptions.py"),
            (5085, "test_ec2/test_instances.py"),
            (6709, "test_dynamodb/models/test_item.py tests/test_dynamodb/test_dynamodb.py"),
        ]
    ],
    "swesmith.json": [
        (
            "swebench/swesmith.x86_64.pandas-dev_1776_pandas.95280573",
            "pytest --disable-warnings --color=no --tb=no --verbose pandas/tests/indexing/test_datetime.py",
        )
    ],
}
WRAPPED, REFUSED = "swegym.nemo-instance-wrapper.jsonl", "swe-rebench-v2.json"


def rows_of(name):
    text = (DATA / "rows" / name).read_text()
    rows = [json.loads(line) for line in text.split("\n") if line] if name.endswith("l") else json.loads(text)
    return rows if isinstance(rows, list) else [rows]


def outcome(file):
    try:
        return [replace(task, file=None) for task in load_tasks(file)]
    except UserError as error:
        return error.cause.rpartition("): ")[2]


def test_no_file_is_left_out():
    assert {path.name for path in (DATA / "rows").iterdir()} == {*EXPECTED, WRAPPED, REFUSED}


@pytest.mark.parametrize("name", EXPECTED)
def test_each_row_gives_its_image_and_test_command(name):
    tasks = load_tasks(DATA / "rows" / name)
    assert [(task.image, task.test_command) for task in tasks] == EXPECTED[name]
    dialects = {"django/django": Dialect.DJANGO, "sympy/sympy": Dialect.SYMPY}
    for task in tasks:
        assert (task.workdir, task.dialect) == ("/testbed", dialects.get(task.repo, Dialect.PYTEST))
        assert "conda activate testbed" in task.activate
        assert task.split == ("test" if "verified" in name else "train")


def test_rows_that_carry_nemos_own_script_and_image_agree_with_ours():
    for task, row in zip(load_tasks(DATA / "rows" / WRAPPED), rows_of(WRAPPED), strict=True):
        script = row["instance"]["test_script"]
        assert shlex.split(task.test_command) == shlex.split(re.findall(r"(?m)^pytest .*", script)[-1])
        assert row["metadata"]["image"].endswith(f"/{task.image.removesuffix(':latest').replace('/', '_')}.sif")
        assert ("PYTHONPATH" in task.activate) == ("export PYTHONPATH" in script)
        assert list(task.pass_to_pass) == json.loads(row["instance"]["PASS_TO_PASS"])


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (f"rows/{REFUSED}", r"row 1 \(unidata__netcdf-c-1925\): its language is c"),
        ("harbor", "simple-task.*Dockerfile"),
    ],
)
def test_what_cannot_run_is_refused_by_name(path, expected):
    with pytest.raises(UserError, match=expected):
        load_tasks(DATA / path)


@pytest.mark.parametrize("name", [*EXPECTED, WRAPPED, REFUSED])
@pytest.mark.parametrize(
    "save",
    [
        lambda rows: b"\xef\xbb\xbf" + jsonl(rows),
        lambda rows: jsonl(rows).replace(b"\n", b"\r\n"),
        lambda rows: b"\n" + jsonl(rows).replace(b"\n", b"\n \n\n"),
        lambda rows: jsonl(rows).decode().encode("utf-16"),
        lambda rows: json.dumps(rows, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        parquet,
    ],
    ids=["bom", "crlf", "blank-lines", "utf-16", "array", "parquet"],
)
def test_rows_read_the_same_however_they_are_saved(tmp_path, name, save):
    (tmp_path / "saved").write_bytes(save(rows_of(name)))
    assert outcome(tmp_path / "saved") == outcome(DATA / "rows" / name)
