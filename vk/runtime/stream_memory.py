"""The memory budget that all of this process's streams share, in tunnels and the kubelet API."""

from prometheus_client import Gauge

import tunnel

# This fits within the hook's memory limit of 512Mi. It also fits within a node's limit of 1Gi,
# together with 300 MiB of caches and 2,000 idle streams.
BUDGET = tunnel.Budget(320 << 20)

Gauge("vk_streams_buffered_bytes", "Bytes that wait for streams' readers.").set_function(
    lambda: BUDGET.used
)
Gauge("vk_streams_evicted", "Streams ended so far to keep those within their bound.").set_function(
    lambda: BUDGET.evictions
)
