"""Task files as people and their programs save them."""

import bz2
import csv
import gzip
import io
import json
import tarfile
from dataclasses import replace

import pytest

from appliance.errors import UserError
from appliance.tasks import streams
from appliance.tasks.loading import TaskSource, load_tasks
from appliance.tasks.streams import zstd
from appliance.utils.files import is_hub_id, read_patch, read_text
from tests.support.tasks import row as own_row
from tests.tasks.synthetic import jsonl, parquet, r2e_row, rebench_row, smith_row, source_of, swe_row, write

ODD_IDS = ("t.py::a[it's]", 't.py::b["x" y]', "t.py::c[\\n-\n]", "t.py::d[é, ...]", "t.py::e[' ']")
PROBLEM = 'It says "no",\r\nthen\rstops. \u2028😊'
ROWS = [swe_row(number=1, PASS_TO_PASS=list(ODD_IDS), problem_statement=PROBLEM), swe_row(number=2, PASS_TO_PASS=[])]


def read(folder, data, name="tasks.jsonl"):
    return tasks_in(write(folder, {name: data}) / name)


def tasks_in(file):
    return [replace(task, file=None) for task in load_tasks(file)]


def table(rows, **options):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def tar(data):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("tasks.jsonl")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


@pytest.fixture(params=["own", "public"])
def make_row(request, tmp_path):
    return swe_row if request.param == "public" else lambda **columns: own_row(tmp_path, **columns)


def test_a_split_means_what_it_plainly_means(tmp_path, make_row):
    splits = ["train", "", " ", None, "Train", "train\t", "TEST", " test ", "Validation", 2025]
    source = source_of(tmp_path, *(make_row(instance_id=str(n), split=split) for n, split in enumerate(splits)))
    assert source.splits() == ["2025", "test", "train", "validation"]
    for setting, expected in [("train", "012345"), (" Test", "67"), ("VALIDATION", "8")]:
        assert "".join(task.id for task in source.require_split(setting, "tasks.split")) == expected


@pytest.mark.parametrize(
    "files",
    [
        {"Dev-00000-of-00001.jsonl": jsonl(ROWS)},
        {"a.jsonl": jsonl(ROWS), "README.md": "---\nconfigs:\n- data_files: {'DEV ': a.jsonl}\n---\n"},
        {"a.jsonl": jsonl({"instance": row, "dataset_split": "Dev"} for row in ROWS)},
    ],
    ids=["file name", "card", "wrapper"],
)
def test_a_split_that_is_named_outside_the_row_has_the_same_spelling(tmp_path, files):
    assert [task.split for task in TaskSource(write(tmp_path, files)).tasks("dEv")] == ["dev", "dev"]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.jsonl.gz", gzip.compress(jsonl(ROWS))),
        ("t.jsonl.zst", zstd.compress(jsonl(ROWS))),
        ("misnamed.jsonl", gzip.compress(jsonl(ROWS))),
        ("joined.gz", b"".join(gzip.compress(jsonl([row])) for row in ROWS)),
        ("joined.zst", b"".join(zstd.compress(jsonl([row])) for row in ROWS)),
        ("t.json.gz", gzip.compress(json.dumps(ROWS, indent=1).encode("utf-16"))),
        ("t.CSV.zst", zstd.compress(table(ROWS))),
        ("t.tsv", table(ROWS, delimiter="\t").decode().encode("utf-16")),
        ("spreadsheet.csv", b"\xef\xbb\xbf" + table(ROWS, delimiter=";") + b";;;;;;;;\r\n\r\n"),
        ("typed.csv", table(ROWS, quoting=csv.QUOTE_ALL).replace(b'","', b'", "')),
        ("joined.csv", table(ROWS[:1]) + b"\xef\xbb\xbf" + table(ROWS[1:])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_form_gives_the_same_tasks(tmp_path, name, data):
    tasks = read(tmp_path, data, name)
    assert tasks == read(tmp_path, jsonl(ROWS))
    assert (tasks[0].pass_to_pass, tasks[0].problem) == (ODD_IDS, PROBLEM)


def test_characters_and_line_endings_may_lie_across_chunks(tmp_path, monkeypatch):
    expected = read(tmp_path, jsonl(ROWS))
    text = "".join(f"{json.dumps(row, ensure_ascii=False)}\r\n" for row in ROWS)
    monkeypatch.setattr(streams, "CHUNK_BYTES", 1)
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(tmp_path, text.encode(encoding)) == expected
        with pytest.raises(UserError, match="line 3: not valid JSON"):
            read(tmp_path, f"{text}{{".encode(encoding))


@pytest.mark.slow
def test_csv_as_pandas_and_datasets_write_it(tmp_path):
    import pandas
    from datasets import Dataset

    long = {"patch": "+ line\n" * 30_000, "PASS_TO_PASS": [f"t.py::test[{n}]" for n in range(1000)]}
    config = {"test_cmd": ["cd .", "pytest -rA"], "env_vars": {"A": "it's"}, "eval_commands": ["export B=1"], "x": []}
    messages = [{"role": "system", "content": "Be good."}, {"role": "user", "content": "From the prompt."}]
    sets = [
        [*ROWS, swe_row(number=3, **long)],
        [rebench_row(**config)],
        [swe_row("Some/Lib", test_cmd=config["test_cmd"])],
        [r2e_row()],
        [smith_row()],
        [{"prompt": messages, "metadata": {"instance": swe_row(problem_statement=""), "split": "test"}}],
        [
            own_row(tmp_path, instance_id=1, keep_install=True, test_timeout=30, format_version=1, split="test"),
            own_row(tmp_path, instance_id=2, PASS_TO_PASS=None, patch=None),
        ],
    ]
    file = tmp_path / "tasks.csv"
    for rows in sets:
        expected = read(tmp_path, jsonl(rows))
        assert len(expected) == len(rows)
        pandas.DataFrame(rows).to_csv(file)
        assert tasks_in(file) == expected
        Dataset.from_list(rows).to_csv(file)
        assert tasks_in(file) == expected

    Dataset.from_list([swe_row(PASS_TO_PASS=[*long["PASS_TO_PASS"], "t.py::one_too_many"])]).to_csv(file)
    with pytest.raises(UserError, match=r"line 2 .*PASS_TO_PASS was cut short.*JSON Lines or Parquet"):
        load_tasks(file)


@pytest.mark.parametrize(
    ("spelt", "expected"),
    [
        ("", ()),
        (" ", ()),
        ("[]", ()),
        ("['a', 'b']", ("a", "b")),
        ("['a' 'b'\n 'c']", ("a", "b", "c")),
        (repr(list(ODD_IDS)), ODD_IDS),
        (f"[{' '.join(map(repr, ODD_IDS))}]", ODD_IDS),
        ("('a',)", ("a",)),
        ("[np.str_('a'), np.str_('b')]", ("a", "b")),
        ("array(['a', 'b'], dtype='<U1')", ("a", "b")),
        (r" ['a[\d]', ] ", (r"a[\d]",)),
    ],
)
def test_a_list_may_be_spelt_in_a_string(tmp_path, make_row, spelt, expected):
    assert read(tmp_path, jsonl([make_row(PASS_TO_PASS=spelt)]))[0].pass_to_pass == expected


@pytest.mark.parametrize(
    "spelt",
    ["['a' 'b' ... 'z']", "['a', 'b'", "[a, b]", "[str(1)]", "['a' + 'b']", "[" * 5000, "'a'", "[1 2]", "[None]"],
    ids=lambda spelt: spelt[:20],
)
def test_text_that_spells_no_whole_list_of_ids_is_refused(tmp_path, make_row, spelt):
    with pytest.raises(UserError, match=r"line 1.*PASS_TO_PASS"):
        read(tmp_path, jsonl([make_row(PASS_TO_PASS=spelt)]))


def test_the_shells_bracket_is_no_list(tmp_path):
    command = '[ "$A" ] || pytest t.py::a[1]'
    assert read(tmp_path, jsonl([rebench_row(test_cmd=command)]))[0].test_command.startswith(command)


def test_an_id_may_be_a_whole_number(tmp_path, make_row):
    rows = [make_row(instance_id=given) for given in (0, 17, 18.0, "007")]
    assert [task.id for task in read(tmp_path, jsonl(rows))] == ["0", "17", "18", "007"]
    assert [task.id for task in read(tmp_path, parquet(rows[:2]))] == ["0", "17"]
    for wrong in (1.5, True, 1e30):
        with pytest.raises(UserError, match="instance_id"):
            read(tmp_path, jsonl([make_row(instance_id=wrong)]))


def test_a_wrappers_id_may_be_a_whole_number(tmp_path):
    slime = {"image": "x", "eval_cmd": "true"}
    for row in (
        {"prompt": "p", "label": 0, "metadata": slime},
        {"prompt": "p", "metadata": slime | {"instance_id": 0}},
        {"extra_info": swe_row(instance_id=0)},
    ):
        assert read(tmp_path, jsonl([row]))[0].id == "0"


def test_true_and_numbers_may_be_spelt_as_a_table_spells_them(tmp_path):
    def task(**columns):
        return read(tmp_path, jsonl([own_row(tmp_path, **columns)]))[0]

    assert all(task(keep_install=given).keep_install is True for given in (1.0, 1, "1.0", "True", "TRUE"))
    assert all(task(keep_install=given).keep_install is False for given in (0.0, 0, "0.0", "False", ""))
    assert task(format_version=1.0, test_timeout="2.5").test_timeout == 2.5
    for column, wrong in [("keep_install", 0.5), ("keep_install", 2), ("test_timeout", "nan"), ("format_version", "2")]:
        with pytest.raises(UserError, match=column):
            task(**{column: wrong})


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("t.gz", gzip.compress(jsonl(ROWS))[:-9], "cannot be unpacked"),
        ("t.gz", gzip.compress(jsonl(ROWS))[:-8] + bytes(8), "cannot be unpacked"),
        ("t.zst", zstd.compress(jsonl(ROWS))[:-9], "cannot be unpacked"),
        ("t.bz2", bz2.compress(jsonl(ROWS)), "not with gzip or zstd"),
        ("t.tar.gz", tar(jsonl(ROWS)), "tar archive"),
        ("t.gz", gzip.compress(parquet(ROWS)), "Parquet file inside"),
        ("t.gz", gzip.compress(jsonl(ROWS) + b"\n" * 70_000 + b"\xe9\n"), "line 70003: .*not UTF-8"),
        ("t.jsonl", "\n\n".encode("utf-16") + b"\x00\xd8a\x00", "line 3: .*not UTF-16"),
        ("t.csv", b"a,b\r1,2\r\xe9,3\r", "line 3: .*not UTF-8"),
        ("t.csv", b'\na,b\n"1\n2",3\n4\n', "line 5: the row has 1 values"),
        ("t.csv", b'a,b\n1,2\n3,"cut\nshort', "line 3: not valid CSV"),
        ("t.csv", b"split,a,split\n", "'split' twice"),
        ("t.txt", table(ROWS), "ends in .csv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_its_line(tmp_path, name, data, expected):
    with pytest.raises(UserError, match=expected):
        read(tmp_path, data, name)


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress], ids=["gzip", "zstd"])
def test_the_limits_hold_for_what_is_unpacked(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(streams, "ROW_LIMIT", 100)
    for data in (b"\n" * 200, jsonl(ROWS) + b"\n" * 200):
        with pytest.raises(UserError, match="limit of 100 rows"):
            read(tmp_path, compress(data))
    monkeypatch.setattr(streams, "FILE_LIMIT_GIB", 1 / 1024)
    with pytest.raises(UserError, match=r"limit of .* GiB"):
        read(tmp_path, compress(b" " * (2 << 20)))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train.jsonl.gz", "test.csv", "Extra.json.zst"], {"train": [0], "test": [1], "extra": [2]}),
        (["train.csv", "test.tsv.gz"], {"train": [0], "test": [1]}),
        (["tasks.jsonl", "tasks.jsonl.gz", "test.csv"], {"train": [0]}),
        (["train.jsonl", "train.csv", "eval_results.csv", "repo/test.csv"], {"train": [0]}),
    ],
)
def test_a_folder_may_hold_each_form_but_copies_and_results_are_not_tasks(tmp_path, names, expected):
    for number, name in enumerate(names):
        data = (table if "sv" in name else jsonl)([swe_row(instance_id=number)])
        compress = {"gz": gzip.compress, "zst": zstd.compress}.get(name.rpartition(".")[2], bytes)
        write(tmp_path, {name: compress(data)})
    source = TaskSource(tmp_path)
    assert {split: [int(task.id) for task in source.tasks(split)] for split in source.splits()} == expected


def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path):
    assert not any(is_hub_id(name, tmp_path) for name in ("data/t.csv", "data/t.jsonl.gz", "data/t.json.zst"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_text_and_patches_may_have_a_byte_order_mark(tmp_path, encoding):
    file = write(tmp_path, {"a": "\ufeff+é\r\n".encode(encoding)}) / "a"
    assert (read_text(file, "recipe", 1), read_patch(file)) == ("+é\n", "+é\r\n".encode())


def test_a_patch_keeps_bytes_that_other_text_may_not_hold(tmp_path):
    data = b"--- a\r\n+\xe9\xff\xed\xa0\x80\0\n" + "+日本\n".encode("shift_jis")
    for mark in (b"", b"\xef\xbb\xbf"):
        file = write(tmp_path, {"a": mark + data}) / "a"
        assert read_patch(file) == data
        with pytest.raises(UserError, match="line 2: the recipe is not UTF-8"):
            read_text(file, "recipe", 1)
    file.write_bytes("\u0a0a\nb\n".encode("utf-16")[:-1])
    with pytest.raises(UserError, match="line 2: the patch is not UTF-16"):
        read_patch(file)


def test_more_of_what_pandas_and_spreadsheets_write(tmp_path):
    (tmp_path / "repo").mkdir()
    rows = [own_row(tmp_path, instance_id=name, test_timeout=30.5) for name in "ab"]
    by_column = {name: {str(index): row[name] for index, row in enumerate(rows)} for name in rows[0]}
    files = {
        "nan.jsonl": "".join(json.dumps(row | {"install_command": float("nan")}) + "\n" for row in rows).encode(),
        "nan.json": json.dumps([row | {"install_command": float("nan")} for row in rows], indent=1).encode(),
        "columns.json": json.dumps(by_column).encode(),
        "indented.json": json.dumps(by_column, indent=1).encode(),
        "german.csv": b"sep=;\r\n" + table([row | {"test_timeout": "30,5"} for row in rows], delimiter=";"),
    }
    clean = read(tmp_path, jsonl(rows))
    assert {name: read(tmp_path, data, name) for name, data in files.items()} == dict.fromkeys(files, clean)
