import pytest

from appliance.gym.build.doctest_removal import without_doctests


def without_f(text, path=None):
    lines = [number for number, line in enumerate(text.splitlines(), 1) if line.strip() == ">>> f()"]
    path = path or ("a.py" if text[0] == '"' else "a.md")
    return without_doctests(path, text.encode(), lines).decode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('""">>> f()\n1\n"""\nx = 1\n', '"""\n"""\nx = 1\n'),
        ('"""\r\n>>> f(\r\n... )\r\n1"""\r\nx = 1\r\n', '"""\r\n"""\r\nx = 1\r\n'),
        ("\"\"\"\n>>> f('''a''')\n1\n\nText.\n\"\"\"\n", '"""\n\nText.\n"""\n'),
        ("\"\"\"\n>>> f('''\n... a''')\n1\n\"\"\"\n", '"""\n"""\n'),
        ('"""\n>>> f()\n1"""  # noqa\n', '"""\n"""  # noqa\n'),
        ('"""\n    >>> f()\n    (1, \\\n2)\n"""\n', '"""\n"""\n'),
        ('"""\n>>> f()\n1\nArgs:\n    a: B.\n"""\n', '"""\nArgs:\n    a: B.\n"""\n'),
    ],
)
def test_a_docstring_keeps_its_quotes(before, after):
    line = before[: before.index(">>>")].count("\n") + 1
    assert without_doctests("a.py", before.encode(), [line]).decode() == after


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
        ('"""A.\n\nExample:\n    >>> f()\n    1\n\nB.\n"""\n', '"""A.\n\nB.\n"""\n'),
        ("A.\n\nExample\n~~~~~~~\n\n>>> f()\n1\n\nB\n~~~\n", "A.\n\nB\n~~~\n"),
        ("```pip install a```\n\n```pycon\n>>> f()\n1\n```\n\nB.\n", "```pip install a```\n\nB.\n"),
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
        "## Usage\n>>> f()\n1\n\nFrom a shell:\n\n    a\n",
        "## Usage\n>>> f()\n1\n\n### Options\n",
        "Usage\n=====\n>>> f()\n1\n\nOptions\n-------\n",
        '"""It lowers the memory\nusage:\n    >>> f()\n    1\n"""\n',
        '"""A.\n\n>>> g()\n::\n>>> f()\n1\n"""\n',
        '"""A.\n\n>>> g()\n2\n>>> f()\n1\n:returns: One.\n"""\n',
    ],
)
def test_a_fence_or_heading_that_still_holds_something_stays(text):
    assert without_f(text) == text.replace("    >>> f()\n    1\n", "").replace(">>> f()\n1\n", "")


@pytest.mark.parametrize(
    ("path", "opening", "closing"),
    [
        ("a.org", "#+BEGIN_SRC python", "#+END_SRC"),
        ("a.adoc", "[source,python]\n----", "----"),
        ("a.md", "<pre>", "</pre>"),
        ("a.md", "~~~", "~~~"),
        ("a.md", '<pre class="python"><code>', "</code></pre>"),
        ("a.md", "<!--", "-->"),
        ("a.md", ":::{doctest}", ":::"),
        ("a.md", "{% highlight pycon %}", "{% endhighlight %}"),
        ("a.adoc", "-----", "-----"),
    ],
)
def test_an_output_ends_with_its_block(path, opening, closing):
    assert without_f(f"A.\n\n{opening}\n>>> f()\n1\n{closing}\nB.\n", path) == "A.\n\nB.\n"
    with_g = f"A.\n\n{opening}\n>>> g()\n2\n>>> f()\n1\n{closing}\nB.\n"
    assert without_f(with_g, path) == with_g.replace(">>> f()\n1\n", "")


@pytest.mark.parametrize("line", ["----", "~~~~~", "  ~~~^^", "a --> b", "</pre>"])
def test_an_output_goes_whole_if_it_only_looks_like_the_end_of_a_block(line):
    assert without_f(f"A.\n\n```\n>>> f()\nname\n{line}\nb\n```\n\nB.\n") == "A.\n\nB.\n"
    assert without_f(f"A.\n\n>>> f()\nname\n{line}\nb\n\nB.\n", "a.rst") == "A.\n\nB.\n"


@pytest.mark.parametrize(
    ("path", "above"), [("a.md", "<pre>a</pre>\n"), ("a.md", "```\n~~~^^\n```\n"), ("a.rst", "Title\n~~~~~\n")]
)
def test_two_blocks_are_never_joined(path, above):
    text = f"{above}\n```\na\n```\n>>> f()\n1\n\n```\nb\n```\n"
    assert without_f(text, path) == text.replace(">>> f()\n1\n", "")


def test_a_closer_behind_an_output_stays():
    assert without_f("<pre>\n>>> g()\n2\n>>> f()\n1</pre>\nB.\n") == "<pre>\n>>> g()\n2\n</pre>\nB.\n"
