"""Python loads this in every process that the tests start, of which there are hundreds.

The garbage collector takes about a third of the time that such a process needs to import torch and to exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
