"""Builds what a node boots from: a kernel, a root disk and a disk of unpacked images."""

from pathlib import Path

from dra_driver.demo import binaries
from tests.e2e.lab import cache, images


def kernel(suite: str) -> Path:
    """A directory with `vmlinuz` and `initrd`, for the kernel of a Debian suite."""
    names = ("kernel.sh", "initrd-init.sh", "rxe.sh", "rxe_namespaces.c")
    scripts = [cache.GUEST_FILES / name for name in names]

    def fill(directory: Path) -> None:
        images.with_root(
            images.build_stage("node"),
            """
            cp "${@:3}" "$root/tmp/"
            cp --remove-destination /etc/resolv.conf /etc/hosts "$root/etc/"
            mount --rbind /dev "$root/dev"
            chroot "$root" bash /tmp/kernel.sh "$2"
            cp "$root"/out/* "$1"
            """,
            directory,
            suite,
            *scripts,
        )

    return cache.cached(f"kernel-{suite}", [*scripts], fill)


def root(containerd_suite: str = "") -> Path:
    """With a Debian suite, such as sid, the nodes have that suite's containerd and runc."""

    def fill(directory: Path) -> None:
        images.with_root(
            images.build_stage("node"),
            """
            if [ -n "$3" ]; then
                cp --remove-destination /etc/resolv.conf /etc/hosts "$root/etc/"
                mount --rbind /dev "$root/dev"
                sed -i "s/trixie/$3/" "$root/etc/apt/sources.list"
                # Sid's index expires in a week, which a mirror can lag. It is still verified.
                chroot "$root" apt-get -o Acquire::Check-Valid-Until=false update
                chroot "$root" apt-get install -y --no-install-recommends containerd runc
                umount --lazy "$root/dev"
            fi
            cp "$2" "$root/usr/local/bin/" && mkfs.ext4 -O ^has_journal -d "$root" "$1" 8G
            """,
            directory / "disk",
            binaries.find("kubelet"),
            containerd_suite,
        )

    inputs = [images.CONTAINERFILE, binaries.KUBERNETES_VERSION]
    return cache.cached(f"root-disk{containerd_suite}", inputs, fill) / "disk"


def containerd(preloaded: list[images.Image], layers: list[str]) -> Path:
    """/var/lib/containerd with these images, built again only when `layers` change.

    The node's own containerd unpacks them natively, which under emulation would take minutes.
    """

    def fill(directory: Path) -> None:
        for number, image in enumerate(preloaded):
            image.write_archive(directory / f"{number}.tar")
        images.with_root(
            images.build_stage("node"),
            """
            cd "$1" && mkdir -p state "$root/var/lib/containerd"
            mount --bind state "$root/var/lib/containerd"
            mount --rbind /dev "$root/dev"
            mount -t proc proc "$root/proc"
            mount -t tmpfs run "$root/run"
            printf 'version = 2\\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\\n' \\
                >"$root/run/config.toml"
            chroot "$root" containerd --config /run/config.toml &
            until [ -S "$root/run/containerd/containerd.sock" ]; do kill -0 $!; sleep 0.1; done
            for archive in *.tar; do
                chroot "$root" ctr --namespace k8s.io images import - <"$archive"
            done
            kill $! && wait
            mkfs.ext4 -O ^has_journal -d state disk 8G
            rm -r state *.tar
            """,
            directory,
        )

    return cache.cached("containerd-disk", [images.CONTAINERFILE, *layers], fill) / "disk"
