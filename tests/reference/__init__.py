"""What transformers gives. `make.py` writes the files."""

import json
from pathlib import Path


def load(name):
    rows = json.loads((Path(__file__).parent / name).read_text())
    del rows["made_by"]
    return rows
