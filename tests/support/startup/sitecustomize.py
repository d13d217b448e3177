"""Each Python that the tests start runs this first. Importing torch makes a million objects that are no garbage.

Nothing that is made before our package is imported is ever collected. So scripts import the large libraries first.
"""

import gc
import sys


def spare_what_was_imported(phase, info):
    """Else each collection would visit them, and so would the exit. What our package makes is collected as usual."""
    if "ignite_trackers" in sys.modules:
        gc.callbacks.remove(spare_what_was_imported)
    else:
        gc.freeze()


gc.callbacks.append(spare_what_was_imported)
gc.set_threshold(50_000)
