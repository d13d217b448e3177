import sys

from ignite_trackers.runs.cli import main

sys.exit(main())
