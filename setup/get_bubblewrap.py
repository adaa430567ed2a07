"""Prints the path of a bubblewrap for `launch.sh test`, installed first if need be."""

import sys

from appliance.errors import ApplianceError
from appliance.install.bubblewrap import ensure_bubblewrap


def main() -> None:
    shown: set[str] = set()

    def show(detail: str, done: int = 0, total: int = 0) -> None:
        if detail not in shown:
            print(detail, file=sys.stderr)
        shown.add(detail)

    try:
        print(ensure_bubblewrap(show))
    except ApplianceError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
