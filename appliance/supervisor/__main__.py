"""`python -m appliance.supervisor RUN_FOLDER`, started by `launching.start`, which hands over the run's lock."""

import sys
from pathlib import Path

from appliance.store.folder import RunFolder
from appliance.supervisor.main import main

main(RunFolder(Path(sys.argv[1])), int(sys.argv[2]), only_pilot=sys.argv[3:] == ["pilot"])
