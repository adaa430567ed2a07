"""Builds launch.sh's environment: build_environment.py UV FOLDER LAYER...

It runs on the bare system Python, so what it imports from the package needs only the standard library.
"""

import sys
import time
from pathlib import Path

_SECONDS_BETWEEN_LINES = 10


def main() -> int:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from appliance.errors import ApplianceError
    from appliance.install.environment import PythonEnvironment

    uv, folder, *layers = sys.argv[1:]
    shown = ""
    shown_at = 0.0

    def show(detail: str, done: int = 0, total: int = 0) -> None:
        nonlocal shown, shown_at
        if detail != shown or time.monotonic() - shown_at >= _SECONDS_BETWEEN_LINES:
            print(f"{detail}: {done >> 20} of {total >> 20} MiB" if total else detail, file=sys.stderr)
            shown = detail
            shown_at = time.monotonic()

    try:
        PythonEnvironment(Path(folder), tuple(layers)).ensure(Path(uv), show)
    except ApplianceError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
