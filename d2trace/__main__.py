import sys

from d2trace.cli.main import main

sys.exit(main())
