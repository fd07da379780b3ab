#!/bin/bash
# What `make soak-cgroups2` runs in the emulated machine: the demo, and then checks of its own.
set -euo pipefail
trap 'echo "Failed at line $LINENO: $BASH_COMMAND" >&2' ERR

if [ -n "${VK_LAB:-}" ]; then # The demo has run this file again, as its RUN.
    test "$(kubectl logs hello)" = "Hello from the provider"
    test "$(echo there | kubectl exec --stdin hello -- cat)" = there
    for place in '"runtimeClassName": "edge"' '"nodeName": "consumer-node"'; do
        main='"name": "main", "image": "busybox:lab", "command": ["sleep", "86400"]'
        limits='"resources": {"limits": {"memory": "64Mi", "cpu": "500m"}}'
        pod=$(kubectl create --output name --filename - <<<"{
            \"apiVersion\": \"v1\", \"kind\": \"Pod\", \"metadata\": {\"generateName\": \"limited-\"},
            \"spec\": {$place, \"containers\": [{$main, $limits}]}}")
        kubectl wait --for condition=Ready --timeout 5m "$pod"
        in_force=$(kubectl exec "$pod" -- cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max)
        test "$in_force" = $'67108864\n50000 100000'
    done
    exit
fi

test "$(stat --file-system --format %T /sys/fs/cgroup)" = cgroup2fs
make demo RUN="bash $0"
if ls -d /sys/fs/cgroup/vk-lab-* 2>/dev/null; then
    echo "The lab has left these cgroups behind." >&2
    exit 1
fi
echo "The demo, logs, exec and limits work with cgroups version 2, on Linux $(uname -r)."
