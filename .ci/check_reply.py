"""Reads what `tipguard generate --json` prints, and fails unless the guard changed the reply."""

import json
import sys

comparison = json.load(sys.stdin)
plain, guarded = (comparison[side]["text"] for side in ("unguarded", "guarded"))
print(f"Python {sys.version.split()[0]}\nWithout the guard:{plain}\nWith it:{guarded}")
if guarded == plain:
    sys.exit("The guard left a loop as it was.")
