"""An ordinary filter, which knows nothing of cpulaunch. It reads lines of {"text": "..."}, and prints their vectors."""

import json
import sys

from model import embed

for line in sys.stdin:
    print(json.dumps(embed(json.loads(line)["text"])))
