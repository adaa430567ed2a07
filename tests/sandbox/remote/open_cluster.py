"""Prints what the Ray transport says of nodes without a token.

Run it in a network namespace, as `python -m tests.sandbox.remote.open_cluster MODE`. Loopback is all there is, so the
transport is told that its address lies beyond it.
"""

import os
import sys
import tempfile

from appliance.sandbox.remote import ray_transport
from tests.support.machines import ray_cluster

if __name__ == "__main__":
    ray_transport._is_loopback = lambda _: False
    ray_transport._exit_when_input_closes = lambda: None
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ray_cluster(folder, 0, RAY_AUTH_MODE=sys.argv[1]):
        os.environ["RAY_AUTH_MODE"] = sys.argv[1]
        ray_transport._nodes = lambda cpu_nodes_only: print("accepted", file=sys.stderr) or sys.exit()
        try:
            ray_transport.main("127.0.0.1:6379", os.devnull)
        finally:
            ray_transport.ray.shutdown()
