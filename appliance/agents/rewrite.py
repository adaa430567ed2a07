"""An agent for very small models: it shows one function and its failure, and takes a new body.

The reply is prefilled up to the end of the docstring, so the model needs to know no format. If the visible test
still fails, the model sees how, and may try again.
"""

import ast
import re
import shlex
from dataclasses import dataclass
from string import ascii_letters
from textwrap import dedent, indent

from appliance.agents.attempt import Attempt
from appliance.records import Message

SYSTEM_PROMPT = Message("system", "You fix bugs in Python code.")
# The body ends at the first line that is not indented, and every token after it would be wasted.
STOP_STRINGS = ("```", *(f"\n{start}" for start in f"{ascii_letters}#@"))
_FEEDBACK_CHARACTERS = 400
_MAX_NAMES = 50
_MAX_FILES = 20


@dataclass(frozen=True)
class _Function:
    """A function, with the text before and after it in its file."""

    path: str
    before: str
    head: str
    """From `def` to the end of the docstring, or of the signature if there is none. Not indented."""
    body: str
    after: str
    margin: str
    newline: str

    def file_with(self, body: str) -> str:
        """Return the whole file, with `body` in the place of the function's own."""
        return self.before + indent(f"{self.head}{body}\n", self.margin).replace("\n", self.newline) + self.after


class RewriteAgent:
    """The `rewrite` agent, which has the model write one function's body anew."""

    async def run(self, attempt: Attempt) -> None:
        function = await _find_function(attempt)
        request = f"```python\n{function.head}{function.body}\n```\n{attempt.problem}\nFix the bug."
        messages = [SYSTEM_PROMPT, Message("user", request)]
        while True:
            reply = await attempt.chat.reply(*messages, prefill=f"```python\n{function.head}", stop=STOP_STRINGS)
            await attempt.sandbox.write_text(function.path, function.file_with(body_of_reply(reply)))
            if not attempt.chat.turns_left or not attempt.visible_test_command:
                return
            result = await attempt.sandbox.run(attempt.visible_test_command)
            if result.exit_code == 0:
                return
            messages = [Message("user", f"{_feedback(result.output)}\nTry again.")]


def body_of_reply(reply: str) -> str:
    """The reply up to its first line that is not indented."""
    return re.split(r"\n(?=\S)", reply, maxsplit=1)[0].rstrip()


def _feedback(output: str) -> str:
    lines = [line for line in output.splitlines() if line.strip()]
    # pytest marks the lines that say what went wrong. Other runners say it last.
    error_lines = [line[1:].strip() for line in lines if line.startswith("E  ")] or lines[-1:]
    return "\n".join(error_lines)[:_FEEDBACK_CHARACTERS] or "The test did not finish."


async def _find_function(attempt: Attempt) -> _Function:
    """Return the task's `function`, or else the first function that its problem statement names."""
    if attempt.function:
        path, _, name = attempt.function.partition("::")
        candidates = [(path, name)]
    else:
        # Words that look like code are tried first_statement.
        code_words = re.findall(r"\b([A-Za-z_]\w*)[(`]", attempt.problem, re.ASCII)
        all_words = re.findall(r"[A-Za-z_]\w*", attempt.problem, re.ASCII)
        names = list(dict.fromkeys(code_words + all_words))[:_MAX_NAMES]
        pattern = shlex.quote(rf"^\s*(async )?def ({'|'.join(names)})\(")
        grep = await attempt.sandbox.run(f"grep -rlsE --include='*.py' --exclude='test_*' {pattern} . | sort")
        paths = grep.output.splitlines()[:_MAX_FILES]
        candidates = [(path, name) for name in names for path in paths]
    sources = {path: await attempt.sandbox.read_text(path) for path in dict(candidates)}
    for path, name in candidates:
        if function := extract_function(path, sources[path], name):
            return function
    raise LookupError(
        f"The rewrite agent cannot find {attempt.function or 'a function that the problem statement names'}. "
        'Give the task a `function` column, such as "pkg/maths.py::mean".'
    )


def extract_function(path: str, source: str, name: str) -> _Function | None:
    """Cut a function out of `source`. `name` may begin with its classes, separated by `.` or `::`."""
    try:
        node: ast.AST = ast.parse(source.encode(errors="surrogateescape"))
    except (SyntaxError, ValueError):
        return None
    for part in re.split(r"\.|::", name):
        matches = [child for child in ast.walk(node) if child is not node and getattr(child, "name", None) == part]
        definitions = [child for child in matches if isinstance(child, ast.stmt)]
        if not definitions:
            return None
        node = definitions[0]
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    byte_order_mark = "\ufeff" if source.startswith("\ufeff") else ""
    lines = re.findall(r"[^\n]*\n|[^\n]+", source.removeprefix(byte_order_mark))
    start = node.lineno - 1
    end = node.end_lineno or 0
    first_statement = node.body[0]
    text = dedent("".join(lines[start:end]).replace("\r\n", "\n")).rstrip("\n")
    if first_statement.lineno == node.lineno:
        split = len(lines[start].encode()[node.col_offset : first_statement.col_offset].decode().rstrip())
    else:
        has_docstring = ast.get_docstring(node) is not None
        head_lines = (first_statement.end_lineno or 0) if has_docstring else first_statement.lineno - 1
        split = len("\n".join(text.split("\n")[: head_lines - start]))
    return _Function(
        path=path,
        before=byte_order_mark + "".join(lines[:start]),
        head=text[:split],
        body=text[split:],
        after="".join(lines[end:]),
        # A string that reaches the left edge keeps `dedent` from doing anything.
        margin="" if text[0].isspace() else lines[start][: node.col_offset],
        newline="\r\n" if lines[start].endswith("\r\n") else "\n",
    )
