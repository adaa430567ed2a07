"""The fine-tuning process's entry point: `python -m appliance.trainers.finetune JOB.json`."""

import json
import sys
from pathlib import Path

from appliance.errors import ApplianceError
from appliance.trainers.finetune.job import FinetuneJob, Method
from appliance.trainers.finetune.training import train


def main() -> None:
    fields = json.loads(Path(sys.argv[1]).read_text())
    fields["method"] = Method(**fields["method"])
    try:
        train(FinetuneJob(**fields))
    except (ApplianceError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
