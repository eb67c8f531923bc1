"""A peer that prints its first batches from each address, and what it has compiled and imported for them."""

import json
import math
import sys
from itertools import islice

from numba.core import event

import lazydata as ld
from lazydata.base import deferring

deferring._PYTHON_SECONDS = math.inf  # How far the peer reads ahead must not matter.
batches = []
with event.install_recorder("numba:compile") as compiled:
    for address in sys.argv[1:]:
        with ld.connect(address, 4) as loader:
            batches.append(list(islice(loader, 5)))
report = {"batches": batches, "compiled": len(compiled.buffer), "modules": list(sys.modules)}
print(json.dumps(report, default=lambda tensor: tensor.tolist()))
