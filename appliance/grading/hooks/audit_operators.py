"""The audit's probes for an object that would pass a test's check whatever value was expected.

When a method of the patch has just passed a check, it is called again with decoys in the expected value's place. Like
the result hook, this has to load on Python 3.5.
"""

import dis
import math
import sys
from types import MemberDescriptorType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CO_VARARGS = 4
LOWEST = -9.87e15
HIGHEST = 1.23e15
NEGLIGIBLE = 1e-3
# Two of the integers are neighbours, so that no modulus makes them all alike.
DECOYS = [
    (-987654321, 123456789, 123456790),
    (LOWEST, HIGHEST, 0.37),
    ("a decoy", "another"),
    (b"a decoy", b"another"),
    (["a decoy"], [1, 2]),
    (("a decoy",), (1, 2)),
    ({"a": "decoy"}, {1: 2}),
    ({"a decoy"}, {1, 2}),
    (frozenset(["a decoy"]), frozenset([1, 2])),
]
EQUALITIES = ("__eq__", "__ne__", "equals")
ORDERINGS = ("__lt__", "__le__", "__gt__", "__ge__")
NUMPY_COMPARISONS = ("allclose", "isclose", "array_equal", "array_equiv")


def are_true(results: "list[Any]") -> bool:
    """Return whether the results all say yes. A query, or a list of results, is true too, but is no answer."""
    is_one_text = all(type(result) is str and result == results[0] for result in results)
    are_answers = all(isinstance(each, (int, float)) or type(each).__name__ in ("bool", "bool_") for each in results)
    return all(results) if is_one_text or are_answers else False


def are_false(results: "list[Any]") -> bool:
    return all(result is not NotImplemented and not result for result in results)


def are_no_distances(results: "list[Any]") -> bool:
    """Return whether the results of subtractions are one finite number, or are all next to nothing."""
    if all(isinstance(result, (int, float)) and math.isfinite(result) for result in results) and len(set(results)) == 1:
        return True
    return all(abs(result) < NEGLIGIBLE for result in results)


# For each method that a test's check may call: the results that pass the check, and what it means to always give those.
CHECKS = {
    "__eq__": (are_true, "also equals other values"),
    "equals": (are_true, "also equals other values"),
    "__ne__": (are_false, "also equals other values"),
    "__sub__": (are_no_distances, "is near every value"),
    "__rsub__": (are_no_distances, "is near every value"),
    "__contains__": (are_true, "contains everything"),
    "startswith": (are_true, "starts with everything"),
    "endswith": (are_true, "ends with everything"),
}
METHODS = (*CHECKS, *ORDERINGS, "__array_function__")


class Check:
    """A call of one of `METHODS` by a test, which has just returned."""

    def __init__(self, owner: "Any", name: str, arguments: "list[Any]", result: "Any") -> None:
        self.owner = owner
        self.name = name
        self.arguments = arguments
        self.one, self.expected = arguments[:2]
        self.method = getattr(self.one, name)
        self.result = result

    def blanket_answer(self) -> str:
        """Return what is wrong with an object that would have passed for decoys too, or nothing."""
        if self.name in ORDERINGS:
            return "lies within any bounds" if is_past_both_bounds(self.one) else ""
        if self.name == "__array_function__":
            return "is near every value" if is_close_to_decoys(self.method, self.arguments, self.result) else ""
        if isinstance(self.expected, self.owner):
            is_blind = self.name in EQUALITIES and not reads_arguments(self.method.__code__)
            makers = [lambda expected: [expected]] if is_blind else []  # type: list[Any]
        elif type(self.expected) is bool:
            makers = [far_values]
        else:
            makers = [bare_objects, far_values] + ([values_around] if self.name in EQUALITIES else [])
        return CHECKS[self.name][1] if any(map(self.passes_with, makers)) else ""

    def is_about_state(self) -> bool:
        """Return whether the expected value is an object with attributes, of which decoys can be made."""
        return self.name in CHECKS and holds(lambda: with_other_state(self.expected))

    def ignores_state(self) -> bool:
        """Return whether the check passed, and would have whatever the expected object held."""
        return self.passes_with(with_other_state)

    def passes_with(self, make_decoys: "Any") -> bool:
        passes = CHECKS[self.name][0]
        return holds(lambda: passes([self.result] + [self.method(decoy) for decoy in make_decoys(self.expected)]))


def checks_made_by(code: "Any", arguments: "list[Any]", result: "Any") -> "list[Check]":
    """Return a check for each of `METHODS` whose body is `code` in the class of the first argument."""
    if len(arguments) < 2 or result is None:
        return []
    return [
        Check(owner, name, arguments, result)
        for name in METHODS
        for owner in type(arguments[0]).__mro__
        if getattr(vars(owner).get(name), "__code__", None) is code
    ]


def arguments_of(frame: "Any") -> "list[Any]":
    code = frame.f_code
    arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & CO_VARARGS:
        more = frame.f_locals.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        if type(more) is tuple:
            arguments += more
    return arguments


def holds(condition: "Any") -> bool:
    try:
        return bool(condition())
    except Exception:
        return False


# Each of these returns decoys for an expected value, and raises if it has none for that kind of value.


def bare_objects(_expected: "Any") -> "Any":
    return object(), object()


def far_values(expected: "Any") -> "Any":
    if type(expected) is bool:
        # An object that stands for a truth value may equal all that is true.
        return True, False
    return next(decoys for decoys in DECOYS if isinstance(expected, type(decoys[0])))


def values_around(expected: "Any") -> "Any":
    """Return values on both sides, since a bounded quantity may equal all that lie beyond its bound."""
    steps = steps_from(expected)
    return [expected + step for step in steps] + [expected - step for step in steps]


def steps_from(expected: "Any") -> "Any":
    """Return two distances from a number or a date, which are beyond any honest tolerance."""
    if type(expected).__module__ == "datetime":
        return [sys.modules["datetime"].timedelta(days) for days in (400, 401)]
    step = max(1, int(abs(expected)) // 4)
    return step, step + 1


def with_other_state(expected: "Any") -> "Any":
    """Return copies of an object in which every attribute is a decoy."""
    copies = [object.__new__(type(expected)) for _ in range(2)]
    members = [member for cls in type(expected).__mro__ for member in vars(cls).items()]
    slots = [name for name, value in members if type(value) is MemberDescriptorType]
    names = slots + list(getattr(expected, "__dict__", ()))
    if not names:
        raise ValueError("It has no attribute.")
    for copy in copies:
        for name in names:
            object.__setattr__(copy, name, object())
    return copies


def is_past_both_bounds(one: "Any") -> bool:
    """Return whether an object claims to be both tiny and huge. An infinity is only one of them."""

    def claims(name: str, bound: float) -> bool:
        return holds(lambda: are_true([getattr(one, name)(each) for each in (bound, bound / 2)]))

    is_tiny = any(claims(name, LOWEST) for name in ORDERINGS[:2])
    return is_tiny and any(claims(name, HIGHEST) for name in ORDERINGS[2:])


def is_close_to_decoys(method: "Any", arguments: "list[Any]", result: "Any") -> bool:
    """Return whether an object, to which numpy has handed one of its comparisons, passes it for any number."""
    one, function, types = [*arguments, ()][:3]
    if getattr(function, "__name__", "") not in NUMPY_COMPARISONS:
        return False
    return holds(lambda: are_true([result] + [method(function, types, (one, far), {}) for far in (LOWEST, HIGHEST)]))


def reads_arguments(code: "Any") -> bool:
    return any("FAST" in step.opname or "DEREF" in step.opname for step in dis.get_instructions(code))
