"""Python loads this in every process that the tests start, of which there are hundreds."""

import atexit
import gc
import os
import time

# With its usual threshold, the garbage collector takes about a fifth of the time that importing torch needs.
gc.set_threshold(100_000)

# A script aborts if one of Gloo's threads is still releasing a tensor when Python ends, as it may be on a busy machine.
# See github.com/pytorch/pytorch/issues/190489.
if "LOCAL_RANK" in os.environ:
    atexit.register(time.sleep, 0.2)
