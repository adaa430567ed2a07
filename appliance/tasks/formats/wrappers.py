"""Taking a task's columns out of the rows that trainers wrap them in.

What a wrapper adds comes out as the columns `image`, `workdir`, `setup_command` and `split`.
"""

from contextlib import suppress

from appliance.errors import UserError
from appliance.tasks.formats.columns import command_list, nested_object, text
from appliance.tasks.formats.shell import script
from appliance.tasks.rows import Row
from appliance.tasks.spellings import parse_structure

_SLIME_COLUMNS = ("remote_env_info", "eval_cmd", "swepro", "image", "workdir", "instance")


def unwrap_row(row: Row) -> Row:
    """Return the task's own columns, which are `row` itself if it has no wrapper."""
    if row.get("FAIL_TO_PASS") not in (None, "") or row.get("expected_output_json"):
        return row
    if row.get("instance"):
        # NeMo's `metadata.image` is left out: it is a file on the machine that wrote the row.
        return _with_columns(nested_object(row, "instance"), split=text(row, "split", "dataset_split"))
    nemo = nested_object(row, "responses_create_params", "metadata")
    if nemo.get("instance_dict"):
        inner = {**nemo, **nested_object(nemo, "instance_dict")}
        return _with_columns(inner, split=text(row, "split") or text(nemo, "split"))
    if tools := nested_object(row, "extra_info", "tools_kwargs"):
        return _unwrap_uni_agent(row, tools)
    metadata = nested_object(row, "metadata")
    if any(map(metadata.get, _SLIME_COLUMNS)):
        return _unwrap_slime(row, metadata)
    extra = nested_object(row, "extra_info")
    if text(extra, "instance_id"):
        return _with_columns(extra, problem_statement=text(extra, "problem_statement") or _prompt_text(row))
    return row


def _unwrap_uni_agent(row: Row, tools: Row) -> Row:
    inner = nested_object(tools, "task", "metadata") or nested_object(tools, "reward", "metadata")
    return _with_columns(
        inner,
        image=text(nested_object(tools, "task", "sandbox"), "image")
        or text(nested_object(tools, "env", "deployment"), "image"),
        setup_command=text(nested_object(tools, "env"), "post_setup_cmd"),
        problem_statement=text(inner, "problem_statement") or _prompt_text(row),
        split=text(row, "split") or text(nested_object(row, "extra_info"), "split"),
    )


def _unwrap_slime(row: Row, metadata: Row) -> Row:
    """Unwrap a row of Slime's, or one of Polar's, which has the task in `instance`.

    Polar's `base_image` is left out: in its published files it is a file on the machine that wrote them.
    """
    given = {key: value for key, value in metadata.items() if value not in (None, "", [], {})}
    inner = {**nested_object(metadata, "instance"), **nested_object(metadata, "remote_env_info"), **given}
    commands = command_list(inner, "pre_commands")
    if isinstance(inner.get("pre_commands"), str):
        # As Slime reads it.
        commands = [command.replace("\\n", "\n") for command in commands]
    return _with_columns(
        inner,
        instance_id=text(inner, "instance_id") or text(row, "label"),
        image=text(inner, "image", "image_url"),
        setup_command=script("set -e", *commands) if commands else "",
        problem_statement=text(inner, "problem_statement") or _prompt_text(row),
        split=text(row, "split"),
    )


def _with_columns(inner: Row, **columns: str) -> Row:
    """Return `inner` with those of the columns set that are not empty."""
    return {**inner, **{name: value for name, value in columns.items() if value}}


def _prompt_text(row: Row) -> str:
    """Return the row's prompt, which is text, or chat messages whose content is text or parts."""
    prompt = row.get("prompt")
    if isinstance(prompt, str) and prompt.startswith(("[{'", '[{"')):
        # CSV holds the messages as text.
        with suppress(UserError):
            prompt = parse_structure(prompt, "prompt")
    if isinstance(prompt, list):
        users = (message for message in prompt if isinstance(message, dict) and message.get("role") == "user")
        prompt = next(users, {}).get("content")
    if isinstance(prompt, list):
        return script(*(text(part, "text") for part in prompt if isinstance(part, dict)))
    return prompt if isinstance(prompt, str) else ""
