#!/usr/bin/env python
"""Export a detectron2 model. The same as `d2trace trace`, and works from a bare checkout."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from d2trace.cli.main import main  # noqa: E402

if __name__ == "__main__":
    sys.exit(main(["trace", *sys.argv[1:]]))
