#!/bin/bash
# lab_nic.sh RELEASE: run in a scratch node root, builds /tmp/lab_nic.ko for Debian's kernel RELEASE.
set -euo pipefail
release=$1 base=${1%-amd64}

apt-get update
apt-get install -y --no-install-recommends gcc-14 make libelf1t64 libssl3t64
mkdir /tmp/build && cd /tmp/build
# Unpacked, because installing the headers would install the kernel and build an initrd too.
apt-get download "linux-headers-$release" "linux-headers-$base-common" "linux-kbuild-$base"
for package in *.deb; do dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C /; done
cp /tmp/lab_nic.c . && echo 'obj-m := lab_nic.o' >Kbuild
make -C "/usr/src/linux-headers-$release" M="$PWD" CONFIG_DEBUG_INFO_BTF_MODULES= modules
x86_64-linux-gnu-strip --strip-debug -o /tmp/lab_nic.ko lab_nic.ko
