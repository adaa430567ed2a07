"""Grading: from a patch to a verdict.

`grader` is the entry point. For each patch, `evaluate_patch` screens it and lays the official tests over it,
`run_tests` runs them, and `reward` compares the outcomes with those of the task's `reference` run. `runners` holds what
is particular to each test runner, and `hooks` the code that runs inside the test process. `admission` decides whether
a task's reward can be trusted at all.
"""
