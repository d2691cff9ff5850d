"""The worker process that reads one part of a large PyTorch trace, and pickles what it collected to stdout."""

import gc
import pickle
import sys
from pathlib import Path

from kperf.ingest.traces import kineto

if __name__ == "__main__":
    gc.disable()
    path = Path(sys.argv[1])
    start, stop, origin = map(int, sys.argv[2:])
    pickle.dump(kineto.part(path, range(start, stop), origin), sys.stdout.buffer)
