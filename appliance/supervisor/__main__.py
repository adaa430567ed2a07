"""The supervisor's command line: `python -m appliance.supervisor RUN_FOLDER LOCK_DESCRIPTOR [pilot]`.

`launch.start_run` starts it, and hands over the run's lock.
"""

import sys
from pathlib import Path

from appliance.store.folder import RunFolder
from appliance.supervisor.main import main

main(RunFolder(Path(sys.argv[1])), int(sys.argv[2]), only_pilot=sys.argv[3:] == ["pilot"])
