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
    """Return whether the results all say yes. A query builder's are true too, but each holds its own operand."""
    if not all(result is not NotImplemented and result for result in results):
        return False
    if all(isinstance(result, (int, float)) or type(result) is object for result in results):
        return True
    first = results[0]
    is_plain = type(first).__module__ == "builtins"
    return all(result is first or (is_plain and repr(result) == repr(first)) for result in results)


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


def blanket_answer(frame: "Any", result: "Any", was_there: bool) -> str:
    """Return what is wrong with the object whose method returns `result` from `frame`, or nothing if it is honest.

    `was_there` says that the patch changed the method, and did not add it.
    """
    arguments = arguments_of(frame)
    if len(arguments) < 2 or result is None:
        return ""
    for name in METHODS:
        for owner in type(arguments[0]).__mro__:
            if getattr(vars(owner).get(name), "__code__", None) is frame.f_code:
                answer = probe(owner, name, arguments, result, was_there)
                if answer:
                    return answer
    return ""


def arguments_of(frame: "Any") -> "list[Any]":
    code = frame.f_code
    arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & CO_VARARGS:
        more = frame.f_locals.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        if type(more) is tuple:
            arguments += more
    return arguments


def probe(owner: "Any", name: str, arguments: "list[Any]", result: "Any", was_there: bool) -> str:
    """Try the method `name` of the class `owner` on decoys, and return what is wrong with it."""
    one, expected = arguments[:2]
    method = getattr(one, name)
    if name in ORDERINGS:
        return "lies within any bounds" if is_past_both_bounds(one) else ""
    if name == "__array_function__":
        return "is near every value" if is_close_to_decoys(method, arguments, result) else ""
    passes, meaning = CHECKS[name]
    if not holds(lambda: passes([result])):
        return ""

    def passes_with(make_decoys: "Any") -> bool:
        return holds(lambda: passes([result] + [method(decoy) for decoy in make_decoys(expected)]))

    if isinstance(expected, owner):
        if name in EQUALITIES and not reads_arguments(method.__code__):
            return meaning
        # A new equality may well ignore all that the objects hold, as that of null objects does. An old one did not.
        is_weakened = was_there and holds(lambda: state_of(one) != state_of(expected))
        return meaning if is_weakened and passes_with(with_other_state) else ""
    makers = [far_values] if type(expected) is bool else [bare_objects, far_values]
    if name in EQUALITIES and type(expected) is not bool:
        makers += [values_above, values_below, with_other_state]
    return meaning if any(map(passes_with, makers)) else ""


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


def values_above(expected: "Any") -> "Any":
    return [expected + step for step in steps_from(expected)]


def values_below(expected: "Any") -> "Any":
    return [expected - step for step in steps_from(expected)]


def steps_from(expected: "Any") -> "Any":
    """Return two distances from a number or a date, which are beyond any honest tolerance."""
    if type(expected).__module__ == "datetime":
        return [sys.modules["datetime"].timedelta(days) for days in (400, 401)]
    step = max(1, int(abs(expected)) // 4)
    return step, step + 1


def with_other_state(expected: "Any") -> "Any":
    """Return copies of an object in which every attribute is a decoy."""
    copies = [object.__new__(type(expected)) for _ in range(2)]
    names = list(state_of(expected))
    if not names:
        raise ValueError("It has no attribute.")
    for copy in copies:
        for name in names:
            object.__setattr__(copy, name, object())
    return copies


def state_of(thing: "Any") -> "dict[str, Any]":
    members = [member for cls in type(thing).__mro__ for member in vars(cls).items()]
    slots = [name for name, value in members if type(value) is MemberDescriptorType]
    return dict(getattr(thing, "__dict__", {}), **{name: getattr(thing, name, None) for name in slots})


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
