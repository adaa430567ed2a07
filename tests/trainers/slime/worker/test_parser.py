import argparse

import pytest

from appliance.errors import UserError
from appliance.trainers.slime.worker.parser import strict_parsing


def parse(words):
    """As Slime does: several parsers, each of which passes over what it does not know."""
    first, second = argparse.ArgumentParser(), argparse.ArgumentParser()
    first.add_argument("--use-tis", action="store_true")
    first.add_argument("--top-k", type=int)
    second.add_argument("--spec", nargs="*")
    with strict_parsing(words.split()):
        return vars(first.parse_known_args()[0]) | vars(second.parse_known_args()[0])


def test_flags_of_any_of_the_parsers_pass():
    assert parse("--spec a b --top-k -1 --use-tis") == {"use_tis": True, "top_k": -1, "spec": ["a", "b"]}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--use-tiss", "no flag --use-tiss. Did you mean --use-tis?"),
        ("--top 3", "no flag --top"),
        ("--use-tis false", "'false' after --use-tis"),
        ("--top-k=1 2", "'2' after --top-k"),
        ("--top-k many", "invalid int value"),
    ],
)
def test_what_would_be_passed_over_is_refused(words, cause):
    with pytest.raises(UserError) as refusal:
        parse(words)
    assert cause in refusal.value.cause
