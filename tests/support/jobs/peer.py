"""A peer that writes each batch's ids as a line. Arguments: address, file, and after how many batches to wait.

It acknowledges every third batch.
"""

import json
import sys

import lazydata as ld

address, path, pause = sys.argv[1:]
with open(path, "w", buffering=1) as log, ld.connect(address, 4, acknowledge="manual", wait=True) as loader:
    print("ready", flush=True)
    input()
    while True:
        batches = loader.stats().get("batches", 0)
        for count, batch in enumerate(loader, batches + 1):
            print(json.dumps(batch["id"].tolist()), file=log)
            if count % 3 == 0:
                loader.acknowledge()
            if count == int(pause):
                print("paused", flush=True)
                input()
        loader.acknowledge()
        if loader.stats()["batches"] == batches:
            break
    print(json.dumps(loader.stats()["leases"]))
