import sys

from ignite_trackers.cli import main

sys.exit(main())
