from dataclasses import replace

import pytest

from appliance.gym.refresh.pass_rates import BugTraits, PassRates

EASY = BugTraits("shapes", "operator", function="a.py::f", size=6, direct=True)
HARD = BugTraits("shapes", "combined", difficulty=2, function="b.py::g", size=9)


def others(traits, count):
    return [replace(traits, function=f"{traits.function}{number}") for number in range(count)]


def test_a_weak_policy_gets_easy_bugs_and_a_strong_one_hard_bugs():
    weak = PassRates([(each, 0.25) for each in others(EASY, 20)])
    strong = PassRates([(each, 1) for each in others(EASY, 40)] + [(each, 0.5) for each in others(HARD, 3)])
    assert weak.promise(EASY) > 100 * weak.promise(HARD)
    assert strong.promise(HARD) > 100 * strong.promise(EASY)


@pytest.mark.parametrize("change", [{"kind": "constant"}, {"project": "sizes"}, {"size": 5}, {"function": "c.py::f"}])
def test_outcomes_overrule_what_was_expected_of_a_kind_a_place_or_a_size(change):
    unsolved = replace(EASY, **change)
    pairs = zip(others(EASY, 30), others(unsolved, 30), strict=True)
    rates = PassRates([group for solvable, other in pairs for group in ((solvable, 0.5), (other, 0))])
    assert rates.predict(EASY) == pytest.approx(0.5, abs=0.1) and rates.predict(unsolved) < 0.1


def test_a_policy_that_knows_the_fixes_of_the_gym_by_heart_still_gets_the_bugs_that_it_can_solve():
    by_heart = [(each, 1) for each in others(replace(EASY, is_given=True), 100)]
    rates = PassRates(by_heart + [(each, 0.25) for each in others(replace(EASY, function="a.py::new"), 10)])
    assert rates.predict(EASY) < 0.5 and rates.promise(EASY) > 10 * rates.promise(HARD)


def test_the_newest_groups_count_most():
    improving = [(EASY, 0)] * 1000 + [(EASY, 1)] * 1000
    assert PassRates(improving).predict(EASY) > 0.9 > 0.1 > PassRates(improving[::-1]).predict(EASY)
