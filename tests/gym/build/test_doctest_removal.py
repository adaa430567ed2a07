import pytest

from appliance.gym.build.doctest_removal import without_doctests


def without_f(text):
    lines = [number for number, line in enumerate(text.splitlines(), 1) if line.strip() == ">>> f()"]
    return without_doctests(text.encode(), lines, in_docstrings=text.lstrip()[0] == '"').decode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('""">>> f()\n1\n"""\nx = 1\n', '"""\n"""\nx = 1\n'),
        ('"""\r\n>>> f(\r\n... )\r\n1"""\r\nx = 1\r\n', '"""\r\n"""\r\nx = 1\r\n'),
        ("\"\"\"\n>>> f('''a''')\n1\n\nText.\n\"\"\"\n", '"""\n\nText.\n"""\n'),
    ],
)
def test_a_docstring_keeps_its_quotes(before, after):
    line = before[: before.index(">>>")].count("\n") + 1
    assert without_doctests(before.encode(), [line], in_docstrings=True).decode() == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('"""Text.\n\n>>> f()\n1\n>>> f()\n1\n"""\n', '"""Text.\n"""\n'),
        ('"""Text.\n\n>>> f()\n1\n\n>>> f()\n1"""\n', '"""Text.\n"""\n'),
        ("Text.\r\n\r\n>>> f()\r\n1\r\n\r\nMore.\r\n", "Text.\r\n\r\nMore.\r\n"),
        ("Text.\n\n>>> f()\n1\n", "Text.\n"),
        ("Text.\n\n>>> f()\n1\n>>> g()\n2\n", "Text.\n\n>>> g()\n2\n"),
    ],
)
def test_a_doctest_leaves_no_gap(before, after):
    assert without_f(before) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('"""Text.\n\nExample:\n\n    >>> f()\n    1\n    >>> f()\n    1\n"""\n', '"""Text.\n"""\n'),
        ('"""Text.\n\nExamples:\n    >>> f()\n    1"""\n', '"""Text.\n    """\n'),
        ('"""Text.\n\nUsage::\n\n    >>> f()\n    1\n\nReturns:\n    1\n"""\n', '"""Text.\n\nReturns:\n    1\n"""\n'),
        ('"""A.\n\nExamples\n--------\n>>> f()\n1\n\nNotes\n-----\nB.\n"""\n', '"""A.\n\nNotes\n-----\nB.\n"""\n'),
        ('"""A.\n\nExample:\n\n    >>> f()\n    1\n\n.. versionadded:: 1\n"""', '"""A.\n\n.. versionadded:: 1\n"""'),
        ("A.\r\n\r\n## Example\r\n\r\n```pycon\r\n>>> f()\r\n1\r\n```\r\n\r\n## B\r\n", "A.\r\n\r\n## B\r\n"),
        ("A.\n\n.. doctest::\n\n   >>> f()\n   1\n\nB.\n", "A.\n\nB.\n"),
    ],
)
def test_the_last_example_takes_its_fence_and_heading_along(before, after):
    assert without_f(before) == after


@pytest.mark.parametrize(
    "text",
    [
        '"""A.\n\nExample:\n    >>> f()\n    1\n    >>> g()\n    2\n"""\n',
        '"""A.\n\nExample:\n>>> g()\n2\n>>> f()\n1\n"""\n',
        '"""A.\n\n>>> g()\nUsage:\n>>> f()\n1\n"""\n',
        "## Usage\n\n```\n>>> g()\n2\n```\n>>> f()\n1\n```\n>>> g()\n2\n```\n",
        "## Usage\n>>> f()\n1\n\nCall it with care.\n",
    ],
)
def test_a_fence_or_heading_that_still_holds_something_stays(text):
    assert without_f(text) == text.replace("    >>> f()\n    1\n", "").replace(">>> f()\n1\n", "")
