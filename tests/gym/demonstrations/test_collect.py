"""`gym collect --gold`, with the real agents, sandboxes and grader."""

import json
import re
from pathlib import Path

import pytest

from appliance.recipe.loading import load_recipe
from tests.support.commands import appliance, as_json
from tests.support.tasks import diff, write_rows

SMALL_RECIPE = ["starter-tools", f"model.name={load_recipe('starter').model.name}"]
pytestmark = pytest.mark.usefixtures("state", "bwrap")
PADDING = "".join(f"def spare_{n}(x):\n    return x + {n}\n\n\n" for n in range(40))
CORE = f"{PADDING}def average(numbers):\n    return _divided(sum(numbers), len(numbers))\n\n\n{PADDING * 3}"
CORE += "def _divided(a, b):\n    return a + b\n"
EXAMPLE = "This fails:\n```python\nfrom stats.core import average\nassert average([1, 2, 6]) == 3\n```"
HIDDEN = "from stats.core import average\nassert average([2, 4]) == 3\nprint('PASSED average')\n"
FILES = {"stats/core.py": CORE, "stats/__init__.py": "", "docs/notes/news.txt": "Old\r\nOlder\r\n", "junk.txt": "x\n"}
FIX = diff(CORE, CORE.replace("a + b", "a / b"), "stats/core.py")
CHORES = diff("Old\r\nOlder\r\n", "New\r\nOld\r\nOlder\r\n", "docs/notes/news.txt") + diff("x\n", "", "junk.txt")
CHORES += diff("", "A = 1\n", "stats/added.py")


def task(folder, name, **columns):
    for path, text in FILES.items():
        (folder / "repo" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "repo" / path).write_bytes(text.encode())
    return {
        "instance_id": name,
        "problem_statement": EXAMPLE,
        "repo_path": "repo",
        "patch": FIX,
        "test_patch": diff("", HIDDEN, "test_hidden.py"),
        "test_command": "python test_hidden.py",
        "FAIL_TO_PASS": ["average"],
        "PASS_TO_PASS": [],
    } | columns


def collect(folder, rows, *words, samples=1):
    source = f"tasks.source={write_rows(folder, rows)}"
    options = ["--gold", "--samples", samples, "--out", folder / "gold.jsonl"]
    budget = ["model.context=8192", "agent.max_turns=30", "tasks.admission_runs=0"]
    found = as_json("gym", "collect", *SMALL_RECIPE, source, *budget, *words, *options)
    return found, [json.loads(line) for line in Path(found["file"]).read_text().splitlines()]


def steps(demonstration):
    """Each call's name, arguments and weight, with all that had been shown before it and its own result."""
    messages = demonstration["messages"]
    for place, message in enumerate(messages):
        for call in message.get("tool_calls", ()):
            shown = "\n".join(each["content"] for each in messages[:place] if each["role"] in ("user", "tool"))
            result = "".join(each["content"] for each in messages[place + 1 : place + 2])
            arguments = json.loads(call["function"]["arguments"])
            yield call["function"]["name"], arguments, message.get("weight", 1), shown, result


def assert_uses_only_what_was_shown(demonstration):
    """The text of its own earlier edits counts too, since pi does not show it again."""
    written = ""
    for name, arguments, weight, shown, _ in steps(demonstration):
        creates = name == "write" or (name == "edit" and arguments.get("old") == "")
        used = [] if creates else arguments.get("path", "").split("/")
        used += re.findall(r'^grep .*"(?:def |class )?(\w+)"', arguments.get("command", ""))
        if (line := arguments.get("first_line") or arguments.get("offset") or 1) > 1:
            assert re.search(rf"\b{line}(:| to | to continue)", shown), arguments
        if weight:
            used += (arguments.get("old") or arguments.get("edits", [{}])[0].get("oldText", "")).splitlines()
        assert all(each in shown or each in written for each in used), arguments
        written += arguments.get("edits", [{}])[0].get("newText", "")


def test_builtin_follows_the_trail_varies_and_recovers_from_masked_mistakes(tmp_path):
    found, demonstrations = collect(tmp_path, [task(tmp_path, "mean")], samples=24)
    assert found["solved"] == 24 and len(demonstrations) >= 5 and not found["pairs"]
    routes, mistakes = set(), set()
    for each in demonstrations:
        assert_uses_only_what_was_shown(each)
        calls = list(steps(each))
        routes.add(" ".join(arguments.get("command", name).split()[0] for name, arguments, *_ in calls))
        for place, (name, _, weight, _, result) in enumerate(calls):
            failed = name == "edit" and (result.startswith("Error") or "Exit status 1" in calls[place + 1][4])
            assert weight == (not failed)
            mistakes.update(result.split()[:1] * failed)
    assert "python grep view grep view edit python submit" in routes and mistakes == {"Error:", "Edited."}


@pytest.mark.parametrize("agent", ["builtin", "builtin agent.tools=full", "pi"])
def test_a_patch_of_several_files_is_played_from_a_statement_that_names_nothing(tmp_path, agent):
    rows = [task(tmp_path, "vague", problem_statement="Means are wrong.", patch=FIX + CHORES), task(tmp_path, "plain")]
    found, demonstrations = collect(tmp_path, rows, *f"agent.name={agent}".split(), samples=2)
    assert found["solved"] == 4 and {each["task"] for each in demonstrations} == {"vague", "plain"}
    for each in demonstrations:
        assert_uses_only_what_was_shown(each)
    commands = [arguments.get("command", "") for _, arguments, *_ in steps(demonstrations[-1])]
    assert {"ls", "ls docs", "ls docs/notes", "ls stats", "rm -- junk.txt"} <= set(commands)


def test_lookalikes_do_not_count_as_seen_and_a_broken_example_is_not_run(tmp_path):
    """The last function's line is part of earlier ones, and the statement has the words of the deleted file's path."""
    buggy = CORE.replace("return a + b", "return x + 1")
    patch = diff(buggy, CORE.replace("a + b", "a / b").replace("len(numbers)", "len(list(numbers))"), "stats/core.py")
    patch += diff("Old\r\nOlder\r\n", "", "docs/notes/news.txt")
    problem = "The docs and notes in news.txt say:\n```python\n>>> average([1, 2, 6])\n3\n```"
    row = task(tmp_path, "lookalike", problem_statement=problem, patch=patch)
    (tmp_path / "repo/stats/core.py").write_text(buggy)
    words = [f"tasks.source={write_rows(tmp_path, [row])}", f"model.name={load_recipe('starter').model.name}"]
    appliance("gym", "collect", *words, "agent.name=builtin", "--gold", "--out", tmp_path / "gold.jsonl")
    calls = list(steps(json.loads((tmp_path / "gold.jsonl").read_text())))
    commands = [arguments.get("command", "") for _, arguments, *_ in calls]
    assert not any(">>>" in each for each in commands) and calls[-1][0] == "submit" and calls[-1][2]
    assert commands.index("ls docs/notes") < commands.index("rm -- docs/notes/news.txt")
    last_shown = [shown for name, _, _, shown, _ in calls if name == "edit"][-1]
    assert "|def _divided(a, b):" in last_shown


@pytest.mark.parametrize(("agent", "turns"), [("builtin", 5), ("pi", 6)])
def test_no_mistake_is_made_without_a_turn_to_recover(tmp_path, agent, turns):
    words = [f"agent.name={agent}", f"agent.max_turns={turns}"]
    found, demonstrations = collect(tmp_path, [task(tmp_path, "mean")], *words, samples=4)
    assert demonstrations and not any("no demonstration" in note for note in found["notes"])


def test_what_cannot_be_demonstrated_is_counted_with_its_cause(tmp_path):
    long = FIX + diff("", "word " * 400 + "\n", "long.txt")
    rows = [task(tmp_path, "fine"), task(tmp_path, "long", patch=long), task(tmp_path, "chores", patch=FIX + CHORES)]
    found, demonstrations = collect(tmp_path, rows, "agent.max_turns=10")
    assert [each["task"] for each in demonstrations] == ["fine"]
    notes = " ".join(found["notes"])
    assert "longer than agent.max_turn_tokens" in notes and "In 1 of 3 episodes" in notes
    assert "more than agent.max_turns = 10." in notes


def test_held_out_tasks_and_their_twins_are_never_demonstrated(tmp_path):
    other = diff(CORE, CORE.replace("a + b", "a / (b or 1)"), "stats/core.py")
    rows = [task(tmp_path, "held", split="test"), task(tmp_path, "twin", problem_statement="`average` is off.")]
    rows.append(task(tmp_path, "other", problem_statement="See `_divided`.", patch=other))
    _, demonstrations = collect(tmp_path, rows)
    assert [each["task"] for each in demonstrations] == ["other"]
    words = ["gym", "collect", *SMALL_RECIPE, "--gold", "--out", tmp_path / "no.jsonl"]
    for wrong, said in [("tasks.split=test", "never demonstrated"), ("agent.name=codex", "builtin and pi")]:
        done = appliance(*words, wrong, "model.context=8192", check=False)
        assert done.returncode == 2 and said in done.stderr


def test_a_project_that_a_gym_holds_out_is_never_demonstrated(tmp_path):
    rows = [
        task(tmp_path, "new", split="unseen"),
        task(tmp_path, "held", split="test", problem_statement="?", patch=""),
    ]
    words = ["gym", "collect", *SMALL_RECIPE, "--gold", "--out", tmp_path / "no.jsonl", "tasks.split=unseen"]
    done = appliance(*words, f"tasks.source={write_rows(tmp_path, rows)}", check=False)
    assert done.returncode == 2 and "'unseen' are held out" in done.stderr
