"""Grades patches, and remembers what need not be run twice."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

from appliance.grading.trying import Reference, grading_sandbox, make_reference, try_changes
from appliance.records import FileChange, Task, Verdict
from appliance.sandbox.patches import PatchError, changes_of
from appliance.sandbox.runtime import Once, Runtime

_CACHED_VERDICTS, _CACHED_REFERENCES = 1024, 1024


class Grader:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._verdicts: OrderedDict[bytes, Verdict] = OrderedDict()
        self._references: Once[Reference] = Once()
        self._referenced: dict[Task, None] = {}

    async def grade(self, task: Task, changes: Sequence[FileChange]) -> Verdict:
        """Episodes often end in the same files, and then share a verdict."""
        key = hashlib.sha256(repr((task, changes)).encode()).digest()
        if key in self._verdicts:
            self._verdicts.move_to_end(key)
            return self._verdicts[key]
        verdict = await self.grade_afresh(task, changes)
        # A time-out may owe something to a busy machine, so it is not handed on.
        if "time_limit" not in verdict.flags:
            self._verdicts[key] = verdict
            if len(self._verdicts) > _CACHED_VERDICTS:
                self._verdicts.popitem(last=False)
        return verdict

    async def grade_afresh(self, task: Task, changes: Sequence[FileChange]) -> Verdict:
        reference = await self.reference(task)
        async with grading_sandbox(self.runtime, task) as sandbox:
            return await try_changes(sandbox, task, changes, reference)

    async def grade_patch(self, task: Task, patch: bytes) -> Verdict:
        reference = await self.reference(task)
        async with grading_sandbox(self.runtime, task) as sandbox:
            try:
                changes = await changes_of(sandbox, patch)
            except (PatchError, OSError) as error:
                return Verdict(0.0, ("patch_does_not_apply",), output=str(error))
            return await try_changes(sandbox, task, changes, reference)

    async def reference(self, task: Task) -> Reference:
        self._referenced[task] = self._referenced.pop(task, None)
        if len(self._referenced) > _CACHED_REFERENCES:
            del self._referenced[oldest := next(iter(self._referenced))]
            self._references.forget(oldest)
        found = await self._references.get(task, lambda: make_reference(self.runtime, task))
        if "time_limit" in found.verdict.flags:
            self._references.forget(task)
        return found
