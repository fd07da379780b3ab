#!/bin/busybox sh
# Process 1 of the emulated machine. emulator.py puts it in the initramfs, beside:
#   /modules/*   the drivers that reach the shared folders, in the order in which they load
#   /shares      one folder a line; the nth has the 9p tag share<n>
#   /kernel      the folder of the kernel's other modules
#   /command     what to run
set -eu
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done

# runc cannot pivot away from an initramfs, so the root is a file system of its own.
mkdir /new /layers
mount -t tmpfs -o mode=755 root /new
number=0
while read -r folder; do
    layer=/layers/$number
    mkdir -p "$layer" "/new$folder"
    mount -t tmpfs layer "$layer"
    mkdir "$layer/shared" "$layer/written" "$layer/work"
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 "share$number" "$layer/shared"
    mount -t overlay -o "lowerdir=$layer/shared,upperdir=$layer/written,workdir=$layer/work" \
        overlay "/new$folder"
    number=$((number + 1))
done </shares

cd /new
mkdir -p dev proc root run/lock sys tmp var/lib var/log usr/lib/modules
chmod 1777 tmp
for name in bin sbin lib lib64; do ln -s "usr/$name" "$name"; done
ln -s /run var/run
rm -rf "usr/lib/modules/$(uname -r)"
ln -s "$(cat /kernel)" "usr/lib/modules/$(uname -r)"
[ -s etc/machine-id ] || echo 0123456789abcdef0123456789abcdef >etc/machine-id
mount -t devtmpfs devtmpfs dev
mkdir dev/pts dev/shm
mount -t devpts devpts dev/pts
mount -t tmpfs shm dev/shm
ln -s /proc/self/fd dev/fd
mount -t proc proc proc
mount -t sysfs sysfs sys
# With systemd's options. nsdelegate limits what a node may write at the root of its own cgroup.
mount -t cgroup2 -o nsdelegate,memory_recursiveprot cgroup2 sys/fs/cgroup
hostname emulated
ip link set lo up
cp /command command
exec switch_root /new /bin/bash /command
