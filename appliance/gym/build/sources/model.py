"""Asks a model for bugs and for problem statements. What it writes is only parsed here, and runs in sandboxes."""

import ast
import difflib
import io
import re
import tokenize
from contextlib import suppress
from dataclasses import dataclass
from textwrap import dedent, indent

from appliance.gateway.clients.openai import OpenAIClient
from appliance.gateway.messages import BadRequest
from appliance.gym.build.candidates import Candidate, Unfit, in_one_function
from appliance.gym.build.injected import Site
from appliance.gym.build.statements import Secrets
from appliance.tasks.starter.source import Source, parse_source

_REPLY_TOKENS, _MOST_CHANGED_LINES, _LONGEST_STATEMENT = 8192, 10, 6000
_FOR_A_BUG = (
    "I am making debugging exercises. Put one subtle, plausible bug into the body of this function, such that it gives "
    "wrong results for some inputs. Change at most three lines. Keep the signature, the docstring and the "
    "formatting, and add no comment. Answer with the whole function in one Python code block.\n\n```python\n{}```"
)
_FOR_A_STATEMENT = (
    "Write the bug report that a user of the library would file for this failure: a title, what they called, what they "
    "expected and what happened. Keep every value exact. Do not mention tests, and do not guess at the cause or the "
    "fix. Write no code block, since the example is added below your text. Answer with the report alone.\n\n{}"
)


@dataclass(frozen=True)
class LLMBugWriter:
    endpoint: OpenAIClient
    model: str

    async def bug(self, site: Site) -> Candidate:
        start, end = site.source.lines(site.function)
        original = site.source.between(start, end)
        reply = await self._asked(_FOR_A_BUG.format(dedent(original.replace("\r\n", "\n"))))
        blocks = re.findall(r"(?ms)^```\w*\n(.*?)^```", reply)
        if not (written := parse_source(dedent(blocks[-1] if blocks else reply))):
            raise Unfit("it does not parse")
        if not (buggy := parse_source(_with_body_of(written, site))) or site.name not in buggy.functions:
            raise Unfit("it does not parse")
        if ast.dump(buggy.functions[site.name]) == ast.dump(site.function):
            raise Unfit("it changes nothing")
        changes = difflib.unified_diff(site.source.text.splitlines(), buggy.text.splitlines(), n=0)
        if sum(line[0] in "+-" for line in list(changes)[2:]) > _MOST_CHANGED_LINES:
            raise Unfit("it changes too much")
        return in_one_function("model", "written", site.file, site.name, buggy, site.test_files, self.model)

    async def statement(self, symptom: str, secrets: Secrets) -> str:
        """The model's report, and then `symptom`. Empty if it will not do: it sees no code, but it may guess well."""
        reply = await self._asked(_FOR_A_STATEMENT.format(symptom))
        # Only the proven example may stand as code.
        report = re.sub(r"(?s)(```|~~~).*?(\1\s*|\Z)", "", reply).strip()
        # A refusal, or a reply that was cut off, does not even say what was called.
        called = re.findall(r"(\w+)\(", symptom) or re.findall(r"\w+", symptom.partition("```python")[2])
        on_topic = any(name in report for name in called)
        if not on_topic or len(report) > _LONGEST_STATEMENT or secrets.told_by(report, symptom):
            return ""
        return f"{report}\n\n{symptom}"

    async def _asked(self, request: str) -> str:
        with suppress(BadRequest):
            return await self.endpoint.text(request, _REPLY_TOKENS)
        return ""


def _with_body_of(written: Source, site: Site) -> str:
    """The file with the written function's code. The signature and the docstring stay ours, and no comment is new."""
    if not (function := written.functions.get(site.function.name)):
        return ""
    new, old = (each.body[ast.get_docstring(each) is not None :] for each in (function, site.function))
    if not (new and old):
        return ""
    start, end = site.source.lines(old[0], old[-1])
    original, lines = site.source.between(start, end), written.text.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(written.text).readline):
        if token.type == tokenize.COMMENT and token.string not in original:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column].rstrip() or "\0"
    kept = [line for line in lines[new[0].lineno - 1 : new[-1].end_lineno] if line != "\0"]
    body = indent(dedent("\n".join(kept) + "\n"), original[: old[0].col_offset])
    return site.source.replaced(start, end, body.replace("\n", "\r\n") if "\r\n" in original else body)
