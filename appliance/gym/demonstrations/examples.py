"""From a file of conversations to tokens, laid out exactly as the gateway would have given and sampled them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from appliance.errors import UserError
from appliance.gateway.history import as_shown
from appliance.gateway.messages import BadRequest
from appliance.gateway.tokens.template import ChatTemplate
from appliance.gym.demonstrations.chats import Chat, chat_of, pair_of
from appliance.tasks.rows import read_rows
from appliance.utils.files import is_table

Example = dict[str, list[int]]
"""`tokens`, and a `mask` that is 1 on those to learn."""

_CHARACTERS_IN_A_TOKEN = 32
_TOO_LONG = "longer than model.context"


@dataclass
class Examples:
    template: ChatTemplate
    context: int
    left_out: Counter[str] = field(default_factory=Counter)

    def read(self, file: Path, pairs: bool) -> Iterator[list[Example]]:
        """For each usable row, its example, or the chosen and the rejected one."""
        if is_table(file.name):
            raise UserError(f"{file} is CSV, in which messages cannot be told from text.", "Save it as JSON Lines.")
        kept = 0
        for place, row in read_rows(file):
            try:
                chats = list(pair_of(row)) if pairs else [chat_of(row)]
                examples = [*filter(None, map(self._example, chats))]
            except BadRequest as error:
                raise UserError(
                    f"{file}, {place}: {error}", "Correct the row. docs/demonstrations.md has the forms."
                ) from None
            except UserError as error:
                raise UserError(f"{file}, {place}: {error.cause}", error.fix or "Correct the row.") from None
            if not all(chat.learnt for chat in chats):
                self.left_out["without a reply to learn"] += 1
            elif len(examples) < len(chats):
                self.left_out[_TOO_LONG] += 1
            elif pairs and examples[0] == examples[1]:
                self.left_out["alike on both sides"] += 1
            else:
                kept += 1
                yield examples
        if not kept:
            why = ", ".join(f"{count} {reason}" for reason, count in self.left_out.items()) or "it is empty"
            more_room = f"Raise model.context, up to the model's positions. A row may now have {self.context} tokens."
            fix = more_room if self.left_out[_TOO_LONG] else "Give it some rows."
            raise UserError(f"{file} has no row to train on: {why}.", fix)

    def _example(self, chat: Chat) -> Example | None:
        """None if it is too long. What follows the last reply to learn is left off."""
        entries = as_shown(chat.entries[: max(chat.learnt, default=-1) + 1], 0)
        if sum(len(each.text) for each in entries) > _CHARACTERS_IN_A_TOKEN * self.context:
            return None
        tokens, mask, start = list[int](), list[int](), 0
        for place, entry in enumerate(entries):
            if entry.role == "assistant":
                new = entries[start:place]
                given = (
                    self.template.continuation(tokens[-1], new)
                    if tokens
                    else self.template.opening(new, "", chat.tools)
                )
                reply, start = self.template.reply(entry), place + 1
                tokens += given + reply
                mask += [0] * len(given) + [int(place in chat.learnt)] * len(reply)
        return {"tokens": tokens, "mask": mask} if len(tokens) <= self.context else None
