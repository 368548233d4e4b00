"""The libraries that users' jobs run, from their makers' wheels, for the guests' Python."""

import sys
from pathlib import Path

from tests.e2e.lab import cache, toolchain

_NCCL = {
    "nvidia-nccl-cu13==2.30.7": "cefa7fdb9710efd0f39c5f1be1d61ff6fc9a996c451265bd7fbdcf9455ed4b50",
}
_INFERENCE = {
    "mooncake-transfer-engine-non-cuda==0.3.13": (
        "628591362ab062c478aea1e07fc84c66301302ef215fec7a9d69cdd6d29fb75b"
    ),
    "nixl-cu12==1.5.2": "dd9301bc09038d543c14e8dc77f915d7c57294e4f722febc03ff56643611db2e",
    "numpy==2.6.0": "f70aa880e06c55d07ad9b0575a524204309cbe16e19daf37c15e064e397f4e78",
}
_GUEST = (
    "--python-version=3.13",
    "--ignore-requires-python",  # pip would hold that against its own Python.
    "--platform=manylinux_2_18_x86_64",
    "--platform=manylinux_2_28_x86_64",
)
_MOONCAKE, _NIXL = "mooncake_transfer_engine_non_cuda.libs", "nixl_cu12.libs"
_LINKS = {
    # NIXL's own libibverbs cannot load the provider for Soft-RoCE.
    f"{_NIXL}/libibverbs-1de1263b.so.1.14.48.0": "/usr/lib/x86_64-linux-gnu/libibverbs.so.1",
    # Mooncake expects curl and libnuma of the image. The driver's has neither, and NIXL has both.
    f"{_MOONCAKE}/libcurl.so.4": f"../{_NIXL}/libcurl-6afc9505.so.4.8.0",
    f"{_MOONCAKE}/libzstd-76b78bac.so.1.4.4": f"../{_NIXL}/libzstd-76b78bac.so.1.4.4",
    f"{_MOONCAKE}/libnuma.so.1": f"../{_NIXL}/libnuma-3387f5e3.so.1.0.0",
}


def nccl() -> Path:
    return _unpacked("nccl", _NCCL, {})


def inference() -> Path:
    """Mooncake and NIXL."""
    return _unpacked("inference", _INFERENCE, _LINKS)


def _unpacked(name: str, hashes: dict[str, str], links: dict[str, str]) -> Path:
    pins = "".join(f"{wheel} --hash=sha256:{digest}\n" for wheel, digest in hashes.items())

    def fill(directory: Path) -> None:
        requirements = directory / "requirements.txt"
        requirements.write_text(pins)
        toolchain.run(
            *(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", *_GUEST),
            *("--only-binary=:all:", f"--target={directory}", f"--requirement={requirements}"),
        )
        for link, target in links.items():
            (directory / link).unlink(missing_ok=True)
            (directory / link).symlink_to(target)

    return cache.cached(name, [pins, str(links)], fill)
