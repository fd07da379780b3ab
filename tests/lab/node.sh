#!/bin/bash
# Process 1 of a node. Arguments: its settings folder, its disk, its name, the Kubernetes programs,
# CoreDNS, and the stem of its log files.
set -eu
settings=$1 disk=$2 name=$3 bin=$4 coredns=$5 logs=$6

echo "$name" >/proc/sys/kernel/hostname
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /var/lib
mkdir -p "$disk"/{kubelet,log} /var/lib/kubelet
mount --bind "$disk/kubelet" /var/lib/kubelet
mount --bind "$disk/log" /var/log
source "$settings/cgroups.sh"

# A kubelet sets these for the whole machine unless it finds them set already.
for pair in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    [ -e "/proc/sys/${pair%=*}" ] || continue
    file=$(mktemp -p /run)
    echo "${pair#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${pair%=*}"
done
mount --make-rshared /

# Every pull goes to a closed local port, whichever registry it names.
HTTP_PROXY=http://127.0.0.1:9 HTTPS_PROXY=http://127.0.0.1:9 containerd --config "$settings/containerd.toml" &>>"$logs-containerd.log" &
until [ -e "$settings/go" ]; do sleep 0.1; done
# A kubelet gives up if containerd is still recovering its containers.
for _ in {1..20}; do
    "$bin/kubelet" --config "$settings/kubelet.json" --kubeconfig "$settings/kubelet.kubeconfig" \
        --node-ip "$(<"$settings/go")" || sleep 0.5
done &
"$bin/kube-proxy" --config "$settings/kube-proxy.json" &>>"$logs-kube-proxy.log" &
"$coredns" -conf "$settings/Corefile" &>>"$logs-coredns.log" &

# A node that lost one of its parts ends, rather than limping on.
wait -n || true
tail -n 5 "$logs"-*.log
