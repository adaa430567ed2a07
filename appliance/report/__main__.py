"""A reporter's command line: `python -m appliance.report SINK RUN_FOLDER SECONDS`."""

import sys
from pathlib import Path

from appliance.report.process import main
from appliance.store.folder import RunFolder

main(sink_name=sys.argv[1], folder=RunFolder(Path(sys.argv[2]).absolute()), seconds=float(sys.argv[3]))
