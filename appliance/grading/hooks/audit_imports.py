"""The audit's fence around a patch's import hooks. They may load the product's modules, but not the tests.

Like the result hook, this has to load on Python 3.5.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class ImportFence:
    """A finder that stands before the patch's own, and finds the tests and their tools without asking those."""

    def __init__(self, is_protected: "Any") -> None:
        self.is_protected = is_protected
        """Says of a module's spec whether the patch's hooks are kept from it."""
        self.seen = {}  # type: dict[int, Any]
        self.fenced = set()  # type: set[int]
        self.path_finders = {}  # type: dict[str, Any]
        self.searching = False

    def new_hooks(self) -> "list[Any]":
        """Return the finders and path hooks that were added since the last call."""
        new = [hook for hook in sys.meta_path + sys.path_hooks if id(hook) not in self.seen and hook is not self]
        self.seen.update((id(hook), hook) for hook in new)
        return new

    def fence(self, hooks: "list[Any]") -> None:
        self.fenced.update(map(id, hooks))
        if self.fenced and sys.meta_path[:1] != [self]:
            sys.meta_path[:] = [self] + [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if self.searching:
            return None
        spec = self.find_without_fenced_hooks(name, path, target)
        return spec if spec and self.is_protected(spec) else None

    def find_without_fenced_hooks(self, name: str, path: "Any", target: "Any") -> "Any":
        # A finder may ask those behind it, and the cache holds what the path hooks made. So all three are set aside.
        in_use = sys.meta_path, sys.path_hooks, sys.path_importer_cache
        finders = [finder for finder in sys.meta_path if id(finder) not in self.fenced and finder is not self]
        sys.meta_path = finders
        sys.path_hooks = [hook for hook in sys.path_hooks if id(hook) not in self.fenced]
        sys.path_importer_cache = self.path_finders
        self.searching = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
            return next(filter(None, specs), None)
        finally:
            self.searching = False
            sys.meta_path, sys.path_hooks, sys.path_importer_cache = in_use
