"""Python loads this in every process that the tests start, of which there are hundreds.

With its usual threshold, the garbage collector takes about a fifth of the time that importing torch needs.
"""

import gc

gc.set_threshold(100_000)
