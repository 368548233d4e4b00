"""Debian 13's QEMU, for the lab with VFs. The host's may be older than 8.0, which added igb."""

from pathlib import Path

from tests.e2e.lab import cache, images


def command() -> list[str]:
    """Returns what starts it with its own libraries and firmware."""

    def fill(directory: Path) -> None:
        images.with_root(
            images.build_stage("node"),
            """
            cp --remove-destination /etc/resolv.conf /etc/hosts "$root/etc/"
            mount --rbind /dev "$root/dev"
            chroot "$root" sh -ec '
                apt-get update && apt-get install -y --no-install-recommends qemu-system-x86
                mkdir /out && cd /out && program=/usr/bin/qemu-system-x86_64
                cp -L $program $(ldd $program | grep -o "/[^ ]*") /usr/share/seabios/* .
                cp -L /usr/share/qemu/*.bin .
                cp /usr/lib/x86_64-linux-gnu/qemu/accel-*.so . || true
            '
            cp "$root"/out/* "$1"
            """,
            directory,
        )

    own = cache.cached("newer-qemu", [Path(__file__)], fill)
    loader = [f"{own}/ld-linux-x86-64.so.2", "--library-path", str(own)]
    return ["env", f"QEMU_MODULE_DIR={own}", *loader, f"{own}/qemu-system-x86_64", "-L", str(own)]
