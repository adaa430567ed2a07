from random import Random

from hypothesis import given
from hypothesis import strategies as st

from appliance.gym.demonstrations.expert.edits import misquote, next_edit, wrong_fix
from tests.support.tasks import BUGGY, FIXED

LINES = st.lists(st.sampled_from(["a\n", "a\n", "  a\n", "\n", "b = 1\n", "def f():\n", "    return a\n", "\x0c\n"]))
FILES = st.builds(lambda lines, end: "".join(lines) + end, LINES, st.sampled_from(["", "a"]))


@given(FILES.filter(bool), FILES)
def test_edits_are_unambiguous_and_lead_to_the_gold_file(current, wanted):
    for _ in range(len(current) + len(wanted)):
        if current == wanted:
            break
        edit = next_edit("f.py", current, wanted)
        assert edit.old and edit.old != edit.new and current.find(edit.old) == current.rfind(edit.old) >= 0
        current = current.replace(edit.old, edit.new)
    assert current == wanted


def test_a_short_function_is_written_anew_and_a_long_one_is_patched():
    edit = next_edit("maths.py", BUGGY, FIXED)
    assert (edit.new, edit.first_line, edit.last_line) == (FIXED.partition("\n\n")[0], 1, 3)
    buggy, fixed = (text.replace("The mean.", "Words. " * 40) for text in (BUGGY, FIXED))
    edit = next_edit("maths.py", buggy, fixed)
    assert (edit.old, edit.new) == ("return sum(numbers) / 2", "return sum(numbers) / len(numbers)")
    for lines, first_line in ((2, 3), (40, 43)):
        longer = (
            text.replace("    return sum", "    prepare()\n" * lines + "    return sum") for text in (buggy, fixed)
        )
        assert next_edit("maths.py", *longer).first_line == first_line


def test_mistakes_are_near_the_right_edit_and_differ_from_it():
    edit = next_edit("maths.py", BUGGY, FIXED)
    assert misquote(edit, BUGGY) == edit.new
    assert misquote(edit, BUGGY + edit.new) == edit.old.replace(" / ", "/")
    assert wrong_fix(edit, Random(0)) == edit.new.replace("/", "*")
