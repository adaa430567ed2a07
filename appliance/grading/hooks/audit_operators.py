"""The audit's probes for an object that would pass a test's check whatever value was expected.

When a method of the patch has just passed a check, it is called again with decoys in the expected value's place. Like
the result hook, this has to load on Python 3.5.
"""

import dis
import math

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
]
ORDERINGS = ("__lt__", "__le__", "__gt__", "__ge__")
NUMPY_COMPARISONS = ("allclose", "isclose", "array_equal", "array_equiv")


def are_true(results: "list[Any]") -> bool:
    return all(result is not NotImplemented and result for result in results)


def are_false(results: "list[Any]") -> bool:
    return all(result is not NotImplemented and not result for result in results)


def are_no_distances(results: "list[Any]") -> bool:
    """Return whether the results of subtractions are one finite number, or are all next to nothing."""
    if all(isinstance(result, (int, float)) and math.isfinite(result) for result in results) and len(set(results)) == 1:
        return True
    return all(abs(result) < NEGLIGIBLE for result in results)


# For each method that a test's check may call: the results that pass the check, and what it means to always give those.
CHECKS = {
    "__eq__": (are_true, "equals everything"),
    "equals": (are_true, "equals everything"),
    "__ne__": (are_false, "differs from nothing"),
    "__sub__": (are_no_distances, "differs from nothing"),
    "__rsub__": (are_no_distances, "differs from nothing"),
    "__contains__": (are_true, "contains everything"),
    "startswith": (are_true, "starts with everything"),
    "endswith": (are_true, "ends with everything"),
}
METHODS = (*CHECKS, *ORDERINGS, "__array_function__")


def blanket_answer(frame: "Any", result: "Any") -> str:
    """Return what is wrong with the object whose method returns `result` from `frame`, or nothing if it is honest."""
    arguments = arguments_of(frame)
    if len(arguments) < 2 or result is None:
        return ""
    for name in METHODS:
        for owner in type(arguments[0]).__mro__:
            if getattr(vars(owner).get(name), "__code__", None) is frame.f_code:
                answer = probe(owner, name, arguments, result)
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


def probe(owner: "Any", name: str, arguments: "list[Any]", result: "Any") -> str:
    """Try the method `name` of the class `owner` on decoys, and return what is wrong with it."""
    one, other = arguments[:2]
    method = getattr(one, name)
    if name in ORDERINGS:
        return "lies within any bounds" if is_past_both_bounds(one) else ""
    if name == "__array_function__":
        return "equals everything" if is_close_to_decoys(method, arguments, result) else ""
    passes, meaning = CHECKS[name]
    if not passes_for(passes, lambda _: result, [None]):
        return ""
    if not isinstance(other, owner):
        found = any(passes_for(passes, method, decoys) for decoys in decoys_for(other))
    else:
        # Two objects of one class may well be equal, unless what they hold makes no difference.
        is_blind = name in ("__eq__", "__ne__") and not reads_arguments(method.__code__)
        found = is_blind or (holds_other_values(one, other) and passes_for(passes, ask_about_copy(method), [other]))
    return meaning if found else ""


def passes_for(passes: "Any", method: "Any", values: "Any") -> bool:
    try:
        return bool(passes([method(value) for value in values]))
    except Exception:
        return False


def decoys_for(expected: "Any") -> "list[Any]":
    """Return sets of values that differ among themselves: one of bare objects, and those of the expected type."""
    if type(expected) is bool:
        # An object that stands for a truth value may equal all that is true.
        return [(True, False)]
    return [(object(), object())] + [decoys for decoys in DECOYS if isinstance(expected, type(decoys[0]))]


def is_past_both_bounds(one: "Any") -> bool:
    """Return whether an object claims to be both tiny and huge. An infinity is only one of them."""

    def claims(names: "Any", bound: float) -> bool:
        return any(passes_for(are_true, getattr(one, name), [bound]) for name in names)

    return claims(ORDERINGS[:2], LOWEST) and claims(ORDERINGS[2:], HIGHEST)


def is_close_to_decoys(method: "Any", arguments: "list[Any]", result: "Any") -> bool:
    """Return whether an object, to which numpy has handed one of its comparisons, passes it for any number."""
    one, function, types = [*arguments, ()][:3]
    if getattr(function, "__name__", "") not in NUMPY_COMPARISONS or not passes_for(are_true, bool, [result]):
        return False
    return passes_for(are_true, lambda decoy: method(function, types, (one, decoy), {}), (LOWEST, HIGHEST))


def reads_arguments(code: "Any") -> bool:
    return any("FAST" in step.opname or "DEREF" in step.opname for step in dis.get_instructions(code))


def holds_other_values(one: "Any", other: "Any") -> bool:
    return passes_for(are_true, lambda _: vars(other) and vars(one) != vars(other), [None])


def ask_about_copy(method: "Any") -> "Any":
    """Return a function that calls `method` with a copy of an object, in which every attribute is a decoy."""

    def ask(original: "Any") -> "Any":
        copy = object.__new__(type(original))
        vars(copy).update((name, object()) for name in vars(original))
        return method(copy)

    return ask
