#!/bin/busybox sh
# shellcheck shell=sh
# PID 1 of the machine that `cargo xtask test-kernel` boots. Its root becomes the
# host's, read-only, with the changes kept in memory.
set -eu
/bin/busybox --install -s /bin
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

for module in /modules/*.ko; do insmod "$module"; done
mkdir -p /host /changes /new
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /new

mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t bpf bpf /new/sys/fs/bpf
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t devtmpfs devtmpfs /new/dev
# nft reads its rules from /dev/stdin.
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
mount -t tmpfs tmpfs /new/run
# /tmp may hold the checkout, so scratch files go elsewhere.
mkdir -p /new/scratch /new/usr/lib/modules
mount -t tmpfs tmpfs /new/scratch
export TMPDIR=/scratch
mount -o bind "/host$(cat /modules/source)" /new/usr/lib/modules

cp /job /bin/busybox /new/run/
exec switch_root /new /run/busybox sh -c 'sh /run/job; /run/busybox poweroff -f'
