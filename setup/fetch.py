"""Saves the URL on standard input to the file named by the argument, for machines without curl and wget.

It runs before there is a Python for `appliance.utils.download`, so it keeps to the standard library of 3.6.
"""

import base64
import http.client
import shutil
import sys
import urllib.parse
import urllib.request


def main() -> None:
    url = urllib.parse.urlsplit(sys.stdin.readline().strip())
    credentials, _, host = url.netloc.rpartition("@")
    request = urllib.request.Request(url._replace(netloc=host).geturl())
    if credentials:
        pair = urllib.parse.unquote_to_bytes(credentials if ":" in credentials else credentials + ":")
        request.add_unredirected_header("Authorization", "Basic " + base64.b64encode(pair).decode())
    try:
        with urllib.request.urlopen(request, timeout=20) as response, open(sys.argv[1], "wb") as file:
            shutil.copyfileobj(response, file)
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"{request.full_url}: {error}")


if __name__ == "__main__":
    main()
