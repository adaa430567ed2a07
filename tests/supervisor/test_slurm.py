"""The example sbatch script, with a real run and the real signal. No Slurm runs, so `scontrol` only takes notes."""

import os
import shlex
import signal
import subprocess
import sys

from appliance.store.folder import run_folder
from appliance.store.reader import Reader
from tests.support.commands import ROOT, until


def test_the_time_limit_signal_saves_and_the_requeued_job_resumes(recipe, tmp_path):
    # This is launch.sh's last line, without the installation before it.
    (tmp_path / "launch.sh").write_text(f'exec {shlex.quote(sys.executable)} -P -m appliance launch "$@"\n')
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >>requests\n')
    (tmp_path / "scontrol").chmod(0o755)
    variables = os.environ | {"SLURM_JOB_ID": "7", "PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    script = ["bash", ROOT / "setup/train.sbatch", recipe, "train.save_every=999", "eval.enabled=false"]
    script.append("tasks.admission_runs=0")
    folder = run_folder("slurm-7")

    with subprocess.Popen([*script, "train.steps=999"], cwd=tmp_path, env=variables) as job:
        until(folder.store.exists, "the run")
        with Reader(folder) as reader:
            until(lambda: reader.run().step, "a step")
            job.send_signal(signal.SIGUSR1)
            assert job.wait(300) == 0
            stopped = reader.run()
    assert (stopped.state, stopped.pid, stopped.checkpoint_step) == ("stopped", None, stopped.step)
    assert (tmp_path / "requests").read_text() == "requeue 7\n"

    subprocess.run([*script, f"train.steps={stopped.step + 1}"], cwd=tmp_path, env=variables, check=True, timeout=300)
    with Reader(folder) as reader:
        assert reader.run().state == "finished"
        assert [step.step for step in reader.steps()] == list(range(1, stopped.step + 2))
        assert not reader.db.execute("SELECT 1 FROM steps WHERE voided").fetchone()
    assert (tmp_path / "requests").read_text() == "requeue 7\n"
