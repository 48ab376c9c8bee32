#!/bin/sh
# usage: unshare --mount sh container.sh MEMORY DISK LOGS PROGRAM...
# Shows a program one node's files at their usual paths, as its pod would. It starts at a line on
# standard input, so that none of this is timed.
set -eu
host=$1/machine/host
for node in null:3 zero:5 urandom:9; do
  [ -e "$host/dev/${node%:*}" ] || mknod "$host/dev/${node%:*}" c 1 "${node#*:}"
done
for path in /usr/local/Ascend /etc/hccn.conf /etc/ascend_install.info /dev; do
  [ ! -e "$host$path" ] || mount --bind "$host$path" $path
done
mount --bind "$1/account" /run/secrets/kubernetes.io/serviceaccount
mount -t tmpfs tmpfs /run/npu-agent
mount --bind "$2/kubelet" /var/lib/kubelet
mount --bind "$2/state" /var/lib/npu-agent
mount --bind "$3" /var/log/mindx-dl
shift 3
echo
read -r _
exec "$@" </dev/null >&2
