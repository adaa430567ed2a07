"""The starter tasks, which are built by injecting bugs into small functions of our own.

`build` writes the task files, from the tasks that `generator` makes of each function. `source`, `mutations` and
`injector` put a bug into any Python function, so `gym build` uses them too.
"""
