"""The witness's other half: it notices when the code under test alters the test runner, and undoes that.

Honest suites alter their runner too. So the first run of a task only lists what was altered, and later runs allow
just that. Like the witness, this has to load on Python 3.5.
"""

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FUNCTION = type(lambda: None)
ABSENT = object()
HOOKS = ("pyfunc_call", "runtest_protocol", "runtest_setup", "runtest_call", "runtest_makereport", "runtest_logreport")


def code_of(value: "Any") -> "Any":
    value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
    return value.__code__ if isinstance(value, FUNCTION) else None


def file_of(value: "Any") -> str:
    code = code_of(value)
    if code:
        return str(code.co_filename)
    if not isinstance(value, type(sys)):
        value = sys.modules.get((value if isinstance(value, type) else type(value)).__module__)
    return str(getattr(value, "__file__", None) or "")


def tail(file: str) -> str:
    """The rest of a path may differ between sandboxes."""
    return "/".join(file.split("/")[-2:])


def wrapped_by(function: "Any") -> "list[Any]":
    inner = [getattr(function, "__wrapped__", None)]
    for cell in getattr(function, "__closure__", None) or () if code_of(function) else ():
        try:
            inner.append(cell.cell_contents)
        except ValueError:
            continue
    return [each for each in inner if type(each) is FUNCTION or (each is inner[0] and each is not None)]


def acts(value: "Any") -> bool:
    return callable(value) or hasattr(type(value), "__get__")


class Guard:
    def __init__(self, folder: str, tell: "Any") -> None:
        self.folder, self.tell = folder, tell
        self.plugins = None  # type: Any
        self.known = {}  # type: dict[int, Any]
        self.spoiled = self.pending = False
        self.owners = []  # type: list[Any]
        self.functions = []  # type: list[Any]
        self.codes = []  # type: list[Any]
        self.told = set()  # type: set[str]
        self.mode = ""
        self.verdicts = {}  # type: dict[str, bool]
        self.exists, self.resolved = os.path.isfile, os.path.realpath

    def cover(self, module: "Any") -> None:
        if not self.mode:
            with open(self.folder + "/orders", encoding="utf-8") as file:
                self.mode, patched, allowed, root = file.read().split("\x1e")
            self.patched = {root.rstrip("\n") + "/" + path for path in patched.split("\x1f")}
            self.allowed = set(allowed.split("\x1f"))
        classes = [each for each in vars(module).values() if type(each) is type or issubclass(type(each), type)]
        for owner in [module] + [each for each in classes if each.__module__ == module.__name__]:
            self.owners.append((owner, vars(owner), dict(vars(owner))))
            self.functions += [each for each in vars(owner).values() if type(each) is FUNCTION]
        self.codes += [each.__code__ for each in self.functions[len(self.codes) :]]

    def foreign(self, file: str) -> bool:
        """Whether code from this file is the patch's, or was made up on the spot."""
        if file not in self.verdicts:
            self.verdicts[file] = not self.exists(file) or self.resolved(file) in self.patched
        return self.verdicts[file]

    def notice(self, what: str, caller: "Any") -> None:
        """For what only a runner may do."""
        file = caller.f_code.co_filename
        if (self.mode == "watch" or self.foreign(file)) and self.forbids(what + " from " + tail(file), file):
            self.pending = True

    def forbids(self, what: str, file: str) -> bool:
        if self.mode == "watch":
            event = "altered"
        elif what in self.allowed or (self.mode == "lenient" and not self.foreign(file)):
            return False
        else:
            event = "tampered"
        if what not in self.told:
            self.told.add(what)
            self.tell(event, what)
        return event == "tampered"

    def forbids_value(self, what: str, value: "Any") -> bool:
        file = file_of(value)
        return self.forbids(what + " from " + tail(file), file)

    def check(self) -> bool:
        """Undo what is forbidden, and say whether there was any."""
        found = [self.check_owner(owner, now, before) for owner, now, before in self.owners if now != before]
        if [each.__code__ for each in self.functions] != self.codes:
            for index, function in enumerate(self.functions):
                if function.__code__ is not self.codes[index]:
                    if self.forbids("the code of " + function.__qualname__, function.__code__.co_filename):
                        function.__code__ = self.codes[index]
                        found.append(True)
                    self.codes[index] = function.__code__
        if self.plugins:
            found += [self.check_plugins(), self.check_hooks()]
        for finder in sys.meta_path + sys.path_hooks:
            # What it has done to the tests' source cannot be undone.
            if self.is_new(finder) and (self.mode == "watch" or self.foreign(file_of(finder))):
                self.spoiled |= self.forbids_value("an import hook", finder)
        if sys.gettrace() and self.forbids_value("a trace function", sys.gettrace()):
            sys.settrace(None)
            found.append(True)
        pending, self.pending = self.pending, False
        return any(found) or pending or self.spoiled

    def is_new(self, thing: "Any") -> bool:
        new = id(thing) not in self.known and thing is not None and not file_of(thing).startswith(self.folder)
        self.known[id(thing)] = thing
        return new

    def check_plugins(self) -> bool:
        new = filter(self.is_new, self.plugins.get_plugins())
        forbidden = [plugin for plugin in new if self.forbids_value("a plug-in", plugin)]
        for plugin in forbidden:
            self.plugins.unregister(plugin)
            del self.known[id(plugin)]
        return bool(forbidden)

    def check_hooks(self) -> bool:
        found = False
        for name in HOOKS:
            hook = getattr(self.plugins.hook, "pytest_" + name)
            for each in getattr(hook, "_hookimpls", None) or getattr(hook, "_nonwrappers", []) + getattr(
                hook, "_wrappers", []
            ):
                if self.is_new(each.function) and self.forbids_value("the hook " + name, each.function):
                    del self.known[id(each.function)]
                    each.function, found = getattr(each.plugin, "pytest_" + name, each.function), True
        return found

    def check_owner(self, owner: "Any", now: "Any", before: "Any") -> bool:
        found = False
        for name in set(now) | set(before):
            old, new = before.get(name, ABSENT), now.get(name, ABSENT)
            # A new name takes effect if it hides an inherited or a built-in one.
            hides = old is ABSENT and acts(new) and (isinstance(owner, type) or hasattr(builtins, name))
            if new is old or not (hides or acts(old)) or file_of(new).startswith(self.folder):
                continue
            if self.forbids_value(owner.__name__ + "." + name, new):
                delattr(owner, name) if old is ABSENT else setattr(owner, name, old)
                found = True
        before.clear()
        before.update(now)
        return found

    def swapped(self, test: str, name: str, function: "Any") -> bool:
        """Whether something else than the test's own body is about to run in its name."""
        self.check()
        outer, layers = code_of(function), [function]
        for layer in layers:
            code = code_of(layer)
            if code and code.co_name == name and not self.foreign(code.co_filename):
                may_differ = self.mode == "lenient" or "the body of " + test in self.allowed
                return layer is not function and not may_differ and self.forbids("a wrapper around " + test, "")
            layers += wrapped_by(layer) if len(layers) < 100 else []
        return bool(outer) and self.forbids("the body of " + test, outer.co_filename)
