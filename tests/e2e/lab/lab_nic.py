"""Builds the test module that gives a guest's netdev DCB, ethtool and devlink calls.

It is cached apart from the kernel, so a lab that does not load it never builds it.
"""

from pathlib import Path

from tests.e2e.lab import cache, images


def module(release: str) -> Path:
    """Returns lab_nic.ko for the kernel with that `uname -r`."""
    sources = [cache.GUEST_FILES / name for name in ("lab_nic.sh", "lab_nic.c")]

    def fill(directory: Path) -> None:
        images.with_root(
            images.build_stage("node"),
            """
            cp "${@:3}" "$root/tmp/"
            cp --remove-destination /etc/resolv.conf /etc/hosts "$root/etc/"
            mount --rbind /dev "$root/dev"
            chroot "$root" bash /tmp/lab_nic.sh "$2"
            cp "$root/tmp/lab_nic.ko" "$1"
            """,
            directory,
            release,
            *sources,
        )

    return cache.cached("lab-nic", [release, *sources], fill) / "lab_nic.ko"
