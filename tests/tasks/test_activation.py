"""The shell lines that public rows get, run by bash against stand-ins for conda's two usual folders."""

import subprocess

import pytest

from tests.tasks.synthetic import rebench_row, smith_row, source_of, swe_row, write

ACTIVATE = 'conda() {{ [ -d {root}/envs/"$2" ] && export CONDA_PREFIX={root}/envs/"$2"; }}\n'


def run(folder, script, condas):
    """`condas` gives the name of the one environment in each folder under /opt."""
    (folder / "testbed").mkdir(exist_ok=True)
    for name, environment in condas.items():
        write(folder / name, {"bin/activate": ACTIVATE.format(root=folder / name), f"envs/{environment}/x": ""})
    moved = script.replace("/opt/", f"{folder}/").replace("cd /testbed", f"cd {folder}/testbed")
    return subprocess.run(["bash", "-c", moved], cwd=folder / "testbed", capture_output=True, text=True)


@pytest.mark.parametrize(
    ("condas", "expected"),
    [
        ({"conda": "testbed"}, "conda"),
        ({"miniconda3": "testbed"}, "miniconda3"),
        ({"conda": "testbed", "miniconda3": "testbed"}, "conda"),
        ({"conda": "other", "miniconda3": "testbed"}, "miniconda3"),
    ],
)
def test_the_first_conda_that_has_the_environment_is_taken(tmp_path, condas, expected):
    for task in source_of(tmp_path, rebench_row(), swe_row(), smith_row()).tasks():
        done = run(tmp_path, f"{task.activate}\necho $CONDA_PREFIX", condas)
        assert done.stdout == f"{tmp_path}/{expected}/envs/testbed\n"


@pytest.mark.parametrize("condas", [{}, {"conda": "other"}], ids=["no conda", "no environment"])
def test_a_failed_activation_fails_although_exports_follow(tmp_path, condas):
    rows = [rebench_row(env_vars={"A": "1"}), swe_row("psf/requests"), smith_row("pudo__dataset")]
    for task in source_of(tmp_path, *rows).tasks():
        done = run(tmp_path, task.activate, condas)
        assert done.returncode == 1 and "can activate the environment testbed" in done.stderr


def test_eval_commands_give_the_agent_their_exports_and_run_before_the_tests(tmp_path):
    commands = ["export A=$A:two", "echo made >>file", "no-such-program", "export B=$(cat file)", "cd /"]
    row = rebench_row(env_vars={"A": "one"}, eval_commands=commands, test_cmd="echo $A $B $(cat file)")
    (task,) = source_of(tmp_path, row).tasks()
    assert run(tmp_path, f"{task.activate}\necho $A; ls", {"conda": "testbed"}).stdout == "one:two\n"
    done = run(tmp_path, f"{task.activate}\n{task.test_command}", {})
    assert (done.returncode, done.stdout) == (0, "one:two made made tests/test_lib.py\n")
