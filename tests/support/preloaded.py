"""What the fork server imports once, so that no process of a test has to. Nothing here may start a thread."""

import functools
import gc
import importlib

import ignite_trackers
from ignite_trackers.monitors import environment

SLOW = [
    "filelock",
    "PIL.Image",
    "tensorboardX",
    "torch._dynamo",
    "torch.distributed.launcher",
    "torch.utils.tensorboard",
    "tests.support.events",
    "tests.support.processes",
]

for name in SLOW:
    importlib.import_module(name)
for name in ignite_trackers.__all__:
    getattr(ignite_trackers, name)
# The test of these answers has a process of its own.
environment._git_state = functools.cache(environment._git_state)
environment._slow_facts(None)

# Else a child's first collection visits every object, and so copies the whole heap.
gc.freeze()
gc.set_threshold(700)  # Back to Python 3.11's default, which sitecustomize.py had raised.
