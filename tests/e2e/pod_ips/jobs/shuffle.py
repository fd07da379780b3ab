"""Shuffle a table on the Dask cluster at argv[1], and print what happened as JSON."""

import json
import socket
import sys

import dask.dataframe
import pandas
from distributed import Client

ROWS, KEYS, PARTITIONS = 200_000, 1000, 8

with Client(sys.argv[1], timeout=120) as client:
    client.wait_for_workers(2, timeout=120)
    hosts = client.run(socket.gethostname)
    table = pandas.DataFrame({"key": [row % KEYS for row in range(ROWS)], "value": range(ROWS)})
    parts = dask.dataframe.from_pandas(table, npartitions=PARTITIONS)
    shuffled = parts.shuffle("key", shuffle_method="p2p").persist()
    # The sums of single partitions are whole only if the shuffle brought each key's rows together.
    sums = shuffled.map_partitions(lambda part: part.groupby("key").sum()).compute()
    held = client.has_what()
    result = {
        "correct": sums.sort_index().equals(table.groupby("key").sum()),
        "workers": {hosts[address]: address for address in held if held[address]},
    }
print(json.dumps(result))
