"""Runs beside a project's code, in its sandbox, as the package `appliance_gym`. It imports nothing else of ours."""
