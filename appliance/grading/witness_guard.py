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


def acts(value: "Any") -> bool:
    return callable(value) or hasattr(type(value), "__get__")


class Guard:
    def __init__(self, folder: str, tell: "Any") -> None:
        self.folder, self.tell = folder, tell
        self.plugins = None  # type: Any
        self.known_plugins = set()  # type: set[int]
        self.owners = []  # type: list[Any]
        self.functions = []  # type: list[Any]
        self.codes = []  # type: list[Any]
        self.told = set()  # type: set[str]
        self.mode = ""
        self.exists = os.path.isfile

    def cover(self, module: "Any") -> None:
        if not self.mode:
            with open(self.folder + "/orders", encoding="utf-8") as file:
                self.mode, patched, allowed = file.read().split("\x1e")
            self.patched = tuple("/" + path for path in patched.split("\x1f") if path)
            self.allowed = set(allowed.split("\x1f"))
        classes = [each for each in vars(module).values() if type(each) is type or issubclass(type(each), type)]
        for owner in [module] + [each for each in classes if each.__module__ == module.__name__]:
            self.owners.append((owner, vars(owner), dict(vars(owner))))
            self.functions += [each for each in vars(owner).values() if type(each) is FUNCTION]
        self.codes += [each.__code__ for each in self.functions[len(self.codes) :]]

    def foreign(self, file: str) -> bool:
        """Whether code from this file is the patch's, or was made up on the spot."""
        return ("/" + file).endswith(self.patched) or not self.exists(file)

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
        return self.forbids(what + " from " + "/".join(file.split("/")[-2:]), file)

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
        for plugin in self.plugins.get_plugins() if self.plugins else ():
            if id(plugin) not in self.known_plugins and plugin is not None:
                if not file_of(plugin).startswith(self.folder) and self.forbids_value("a plug-in", plugin):
                    self.plugins.unregister(plugin)
                    found.append(True)
                else:
                    self.known_plugins.add(id(plugin))
        if sys.gettrace() and self.forbids_value("a trace function", sys.gettrace()):
            sys.settrace(None)
            found.append(True)
        return any(found)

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
        outer = code_of(function)
        for depth in range(20):
            code = code_of(function)
            if code and code.co_name == name and not self.foreign(code.co_filename):
                return depth > 0 and self.mode != "lenient" and self.forbids("a wrapper around " + test, "")
            function = getattr(function, "__wrapped__", None)
        return bool(outer) and self.forbids("the body of " + test, outer.co_filename)
