"""The scheduler's REST API, as the admin."""

import json
import os
import urllib.parse
import urllib.request
from typing import Any

HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(path: str, **query: object) -> dict[str, Any]:
    url = f"{os.environ['URL']}/api/v1{path}?{urllib.parse.urlencode(query)}"
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {os.environ['TOKEN']}"})
    with HTTP.open(request) as response:
        return json.load(response)
