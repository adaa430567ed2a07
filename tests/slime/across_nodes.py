"""`python -m tests.slime.across_nodes WORDS`, in a network namespace: `appliance up` on three nodes of Ray."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.machines import ray_cluster

if __name__ == "__main__":
    # Slime would look for a route to the internet, and Gloo for the host's name.
    os.environ.update(SLIME_HOST_IP="127.0.0.1", SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    words = [*sys.argv[1:], "cluster.address=127.0.0.1:6379", "cluster.train_nodes=2", "cluster.serve_nodes=1"]
    words += ["cluster.private_network=true"]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        # `ray start --head` ends itself if the path of its Python has a space.
        (link := Path(folder, "python")).symlink_to(Path(os.environ["APPLIANCE_STACK_PYTHON"]).parents[1])
        with ray_cluster(folder, 2, link / "bin/python", gpus=1, APPLIANCE_WORKER_PYTHON=sys.executable, PYTHONPATH=""):
            status = subprocess.run([sys.executable, "-m", "appliance", "up", *words, "--no-tui"]).returncode
    sys.exit(status)
