"""Real gepa, real sandboxes and real grading. The endpoint is scripted, so no gain is claimed from it."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from appliance.agents.skill import read_skill, skill_text
from appliance.errors import UserError
from appliance.recipe.schema import SandboxConfig
from appliance.sandbox.create import temporary_runtime
from tests.support.commands import appliance, as_json
from tests.support.endpoint import refuses, says, scripted_endpoint
from tests.support.engine import END, answer, scripted_engine, tokens_of
from tests.support.programs import farewell, play
from tests.support.tasks import make_task, row, write_rows

pytestmark = pytest.mark.usefixtures("state", "bwrap")
ADVICE = "Divide by the length."


def reflections(seen):
    return [each for each in seen if each["model"] == "thinker"]


def student_and_thinker(request):
    if request["model"] == "thinker":
        return says(f"```\n{ADVICE}\n```")
    return says(f"\n    return sum(numbers) / {'len(numbers)' if ADVICE in str(request['messages']) else 5}")


@pytest.fixture
def words(tmp_path):
    rows = [row(tmp_path, instance_id=f"t{n}", split="train" if n < 4 else "test") for n in range(7)]
    settings = [f"tasks.source={write_rows(tmp_path, rows)}", "tasks.admission_runs=0", "eval.samples=1"]
    options = ["--model", "student", "--reflection-model", "thinker", "--validation", 1]
    return ["gym", "skill", "starter", *settings, *options, "--out", tmp_path / "skills/fixing-bugs", "--endpoint"]


def test_the_search_reflects_keeps_its_budget_and_goes_on(words):
    with scripted_endpoint(student_and_thinker) as (url, seen):
        found = as_json(*words, url, "--budget", 8)
        (asked,) = reflections(seen)
        assert "assert 1.8 == 3" in asked["messages"][0]["content"], asked["messages"][0]["content"]
        assert (found["episodes"], found["reflections"], found["validation_scores"]) == (8, 1, [0, 1])
        held_out = found["held_out"]
        assert [held_out[side]["pass_at_1"]["value"] for side in "ab"] == [0, 1]
        assert held_out["difference"]["tasks"] == 3 and held_out["difference"]["low"] < 1
        front = yaml.safe_load(Path(found["file"]).read_text().split("---")[1])
        assert (front["name"], read_skill(found["file"])) == ("fixing-bugs", ADVICE)
        assert "thinker" in front["description"]

        before = len(seen)
        done = appliance(*words, url, "--budget", 15)
        assert "played 11 episodes" in done.stdout and "95% interval" in done.stdout
        assert len(seen) - before == 3 and len(reflections(seen)) == 1
        (file := Path(found["file"])).write_text(file.read_text().replace("description:", "description: Mine."))
        assert "exists already" in appliance(*words, url, "--budget", 15, check=False).stderr


def test_a_failing_reflection_model_stops_the_search_and_a_useless_one_writes_nothing(words, tmp_path):
    reply = refuses(402, "No credit.")

    def script(request):
        return reply if request["model"] == "thinker" else student_and_thinker(request)

    with scripted_endpoint(script) as (url, seen):
        done = appliance(*words, url, check=False)
        assert done.returncode == 1 and "No credit" in done.stderr and len(seen) == 5
        reply = says("```\nTry harder.\n```")
        assert as_json(*words, url, "--budget", 8)["file"] is None and not (tmp_path / "skills").exists()
        assert "Raise it to 8" in appliance(*words, url, "--budget", 7, check=False).stderr


def test_a_skill_file_reads_as_people_save_it(tmp_path):
    (tmp_path / "SKILL.md").write_bytes("\ufeff\r\n---\r\nname: a\r\n---\r\n\r\nOne\r\n---\r\nTwo\r\n".encode())
    assert read_skill(str(tmp_path)) == "One\n---\nTwo"
    (tmp_path / "SKILL.md").write_text("---\nname: a\n---")
    with pytest.raises(UserError, match="has no text"):
        read_skill(str(tmp_path))
    assert "agent.skill" in appliance("plan", "starter", "agent.skill=absent.md", check=False).stderr


@pytest.mark.parametrize("agent", ["pi", "codex"])
async def test_real_programs_pick_the_file_up_and_a_recipe_gives_it_whole(
    agent, template, real_model, tmp_path, monkeypatch
):
    def in_its_home(context):
        found = program.invocation(context)
        return replace(found, files={**found.files, ".agents/skills/fixing-bugs/SKILL.md": text})

    module = import_module(f"appliance.agents.programs.{agent}")
    program = module.PROGRAM
    text = skill_text("fixing-bugs", "For: rare bugs.", ADVICE)
    reply = [*tokens_of(real_model, farewell(agent)), END]
    monkeypatch.setattr(module, "PROGRAM", replace(program, invocation=in_its_home))
    (tmp_path / "SKILL.md").write_text(text)
    settings = (f"agent.name={agent}", f"agent.skill={tmp_path}")
    async with (
        temporary_runtime(SandboxConfig(), print) as runtime,
        scripted_engine(lambda _: answer(reply)) as (engine, _),
    ):
        group, _ = await play(runtime, template, engine, make_task(tmp_path), tmp_path, *settings)
    told = "".join(message.content for message in group.episodes[0].turns[0].messages)
    assert "fixing-bugs/SKILL.md" in told and ADVICE in told
