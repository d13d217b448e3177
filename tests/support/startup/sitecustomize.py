"""Each Python that the tests start runs this first. Importing torch makes a million objects that are no garbage."""

import gc

gc.set_threshold(200_000)
