#!/bin/sh
# contain.sh ROOT PROGRAM SETPRIV PRIVILEGED SETPRIV_ARGUMENTS...
#
# Runs in a mount namespace of its own. Makes the folder ROOT a container's read-only root, with
# PROGRAM where the image has it. /sys is always read-only: its settings are the whole machine's.
set -eu
root=$1 program=$2 setpriv=$3 privileged=$4
shift 4

mount --bind "$root" "$root"
mkdir -p "$root/proc" "$root/sys/module" "$root/usr/local/bin"
touch "$root/usr/local/bin/kubelane" "$root/setpriv"
mount --bind "$program" "$root/usr/local/bin/kubelane"
mount --bind "$setpriv" "$root/setpriv"
# Unlike the image's, these two programs are linked dynamically.
for folder in /lib /lib64 /usr/lib /usr/lib64; do
  if [ -d "$folder" ]; then
    mkdir -p "$root$folder"
    mount --rbind "$folder" "$root$folder"
  fi
done
mount --bind -o ro /sys/module "$root/sys/module"
mount --rbind /proc "$root/proc"
if [ "$privileged" = false ]; then
  mount --bind -o ro /proc/sys "$root/proc/sys"
fi
mount -o remount,bind,ro "$root"
exec chroot "$root" /setpriv --pdeathsig=KILL "$@"
