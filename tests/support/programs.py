"""Playing a whole episode with an agent program, and what a scripted model says to each of them."""

import json
import os
import re
import shlex
import shutil
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path

from appliance.recipe.loading import load_recipe
from appliance.rollout.harness import Harness
from appliance.rollout.policy import EnginePolicy
from appliance.store.folder import RunFolder
from appliance.store.reader import Reader
from appliance.store.writer import Writer

ALL_AGENTS = bool(os.environ.get("APPLIANCE_TEST_ALL_AGENTS"))
ROOMY = ["model.context=65536", "agent.max_turns=60", "agent.max_turn_tokens=1024", "agent.timeout=180"]
_SHELLS = {"claude_code": "Bash", "codex": "exec_command", "qwen_code": "run_shell_command"}


async def play(runtime, template, engine, task, folder, *settings):
    """The group, and what the store holds of its last episode."""
    recipe = load_recipe("starter", [*ROOMY, *settings])
    store = Writer(RunFolder(folder).store)
    group = store.begin_group("train", task, 0, 0)
    async with AsyncExitStack() as stack:
        harness = Harness(recipe, runtime, nullcontext, stack)
        await harness.start_agent(lambda *_: None)
        await harness.dispatcher(EnginePolicy(engine, template), store).play_group(group, [0], 1.0)
    with Reader(RunFolder(folder)) as reader:
        return group, reader.body(group.episodes[-1].id)


def call(name, **arguments):
    """With spacing and escapes that no program gives back as they were."""
    text = json.dumps({"name": name, "arguments": arguments}, separators=(" ,  ", ": ")).replace("~", "\\u007e")
    return f"I will go on. \n<tool_call>\n{text}\n</tool_call>"


def in_xml(text):
    """The same calls, in Qwen3-Coder's format."""

    def rewritten(found):
        name, arguments = json.loads(found[1]).values()
        values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"

    return re.sub(r"<tool_call>\n(.*)\n</tool_call>", rewritten, text)


def shell(agent, command, **options):
    arguments = {"cmd" if agent == "codex" else "command": command, **options}
    if agent in ("claude_code", "opencode", "qwen_code"):
        arguments["description"] = "Look ~ around"
    return call(_SHELLS.get(agent, "bash"), **arguments)


def fixing(agent, path, whole_path):
    """Reading and editing, with the program's own tools where it has them."""
    old, new = "/ 2", "/ len(numbers)"
    if agent == "pi":
        return [call("read", path=path), call("edit", edits=[{"newText": new, "oldText": old}], path=path)]
    if agent == "opencode":
        return [call("read", filePath=whole_path), call("edit", newString=new, oldString=old, filePath=whole_path)]
    if agent in ("claude_code", "qwen_code"):
        read, edit = ("Read", "Edit") if agent == "claude_code" else ("read_file", "edit")
        return [call(read, file_path=whole_path), call(edit, new_string=new, old_string=old, file_path=whole_path)]
    return [shell(agent, f"cat {path}"), shell(agent, replacing(path))]


def replacing(path):
    edit = f"text = open({path!r}).read(); open({path!r}, 'w').write(text.replace('/ 2', '/ len(numbers)'))"
    return f'python -c "{edit}"'


def farewell(agent):
    return shell(agent, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT") if agent == "mini_swe_agent" else "It is fixed."


def changed_files(patch):
    return re.findall(r"^\+\+\+ b/(.*)$", patch, re.MULTILINE)


def own_agent(folder, *steps):
    """The settings that run it from a folder that only we may read."""
    (folder / "my agent").mkdir(mode=0o700, exist_ok=True)
    shutil.copy(Path(__file__).with_name("own_agent.py"), folder / "my agent")
    command = f'python "$APPLIANCE_AGENT_FOLDER/own_agent.py" {shlex.join(steps)};'
    return ["agent.name=command", f"agent.folder={folder}/my agent", f"agent.command={command}"]
