"""The code that runs inside a task's own test process. It loads on Python 3.5, and imports nothing else of ours."""
