"""Renders CPU and memory usage as a kubelet's /stats/summary."""

from datetime import UTC, datetime

from vk.kube.resources import Json, timestamp
from vk.kubelet.usage import NANO, Meter, Reading


def summary(reading: Reading) -> Json:
    node = {"nodeName": reading.node_name, "startTime": _timestamp(reading.node.started)}
    pods = [
        {
            "podRef": {"name": pod.name, "namespace": pod.namespace, "uid": pod.uid},
            "containers": [{"name": n, **_stats(meter)} for n, meter in pod.containers.items()],
            **_stats(pod.total()),
        }
        for pod in reading.pods
    ]
    return {"node": node | _stats(reading.node) if reading.known else node, "pods": pods}


def _stats(meter: Meter) -> Json:
    moment = _timestamp(meter.at)
    return {
        "startTime": _timestamp(meter.started),
        "cpu": {
            "time": moment,
            "usageNanoCores": round(meter.cores * NANO),
            "usageCoreNanoSeconds": round(meter.seconds * NANO),
        },
        "memory": {"time": moment, "workingSetBytes": meter.memory},
    }


def _timestamp(seconds: float) -> str:
    return timestamp(datetime.fromtimestamp(seconds, UTC))
