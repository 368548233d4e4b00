#!/bin/bash
# bootstrap.sh ROOT [MIRROR]: makes a tree that stands in for the image debian:trixie-slim.
set -euo pipefail
root=$1

mkdir -p "$root/etc/dpkg/dpkg.cfg.d"
cat >"$root/etc/dpkg/dpkg.cfg.d/slim" <<'CONF'
force-unsafe-io
path-exclude /usr/share/doc/*
path-exclude /usr/share/info/*
path-exclude /usr/share/locale/*
path-exclude /usr/share/man/*
CONF
debootstrap --variant=minbase trixie "$@"

cd "$root"
echo 'Dir::Cache::pkgcache ""; Dir::Cache::srcpkgcache ""; Acquire::Languages "none";
DPkg::Post-Invoke { "rm -f /var/cache/apt/archives/*.deb"; };' >etc/apt/apt.conf.d/slim
printf '#!/bin/sh\nexit 101\n' >usr/sbin/policy-rc.d && chmod +x usr/sbin/policy-rc.d
rm -rf --one-file-system usr/share/{doc,info,locale,man}/* var/{cache/apt,lib/apt/lists}/* dev/*
