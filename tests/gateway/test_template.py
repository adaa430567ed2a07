import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from appliance.errors import UserError
from appliance.gateway.messages import ChatMessage
from appliance.gateway.tokens.template import ChatTemplate
from tests.support.engine import END, tokens_of

START = 1
PIECES = ["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "<|endoftext|>", "assistant\n", "é", "{{ x }}", " "]


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return Tokenizer.from_file(str(real_model / "tokenizer.json"))


@pytest.mark.parametrize("ended_by_itself", [True, False])
def test_turn_by_turn_gives_what_transformers_gives_at_once(template, real_model, ended_by_itself):
    from transformers import AutoTokenizer

    messages = [
        ChatMessage("user", "What is 2 + 2?"),
        ChatMessage("assistant", "It is 4."),
        ChatMessage("user", "Sure?\n"),
    ]
    sampled = tokens_of(real_model, "It is 4.") + [END] * ended_by_itself
    ours = template.opening(messages[:1], "") + sampled + template.continuation(sampled[-1], messages[2:], "")
    theirs = AutoTokenizer.from_pretrained(real_model).apply_chat_template(
        [{"role": each.role, "content": each.text} for each in messages], add_generation_prompt=True
    )
    assert ours == theirs["input_ids"]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_outside_text_stays_text(template, tokenizer, text):
    tokens = template.continuation(END, [ChatMessage("user", text)], text)
    assert [token for token in tokens if token < 17] == [START, END, START]
    wanted = f"\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n{text}"
    assert tokenizer.decode(tokens, skip_special_tokens=False) == wanted


def test_a_model_without_a_template_gets_a_plain_one(real_model, tokenizer, tmp_path):
    with pytest.raises(UserError, match=r"no tokenizer\.json"):
        ChatTemplate(tmp_path)
    shutil.copy(real_model / "tokenizer.json", tmp_path)
    assert (
        tokenizer.decode(ChatTemplate(tmp_path).opening([ChatMessage("user", "Hi")], "So"))
        == "user:\nHi\n\nassistant:\nSo"
    )
