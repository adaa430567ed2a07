"""Answers the request in one JSON file, and writes the answer to another."""

import json
import sys
from pathlib import Path

from .doctests import pointing_doctests
from .forking import Checkout
from .reducing import example_of

if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text())
    job = {"example": example_of, "doctests": pointing_doctests}[request["job"]]
    answer = job(Checkout(request["versions"]), **request["arguments"])  # type: ignore[operator]
    Path(sys.argv[2]).write_text(json.dumps(answer))
