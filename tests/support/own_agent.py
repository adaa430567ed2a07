"""A user's own agent for `command`. Its arguments are what it does, in order: `ask`, or a shell command."""

import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

messages = [{"role": "user", "content": Path(os.environ["APPLIANCE_PROBLEM_FILE"]).read_text()}]
for step in sys.argv[1:]:
    if step != "ask":
        said = subprocess.run(step, shell=True, capture_output=True, text=True).stdout
        messages.append({"role": "user", "content": said or "Done."})
        continue
    body = json.dumps({"model": os.environ["APPLIANCE_MODEL"], "messages": messages}).encode()
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers)
    try:
        messages.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
    except OSError as error:
        print(error, flush=True)
