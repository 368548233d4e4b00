"""Device names: DNS labels that outlast reboots and kernel renames."""

import hashlib
import re

from dra_driver.model import device_of

_MAX_LENGTH = 63 - len("-s1023")  # a label's limit, less the longest share suffix


def for_function(address: str, sub_function: int | None = None) -> str:
    return label(f"pci-{address}" + ("" if sub_function is None else f"-sf{sub_function}"))


def label(text: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    if not name or len(name) > _MAX_LENGTH or device_of(name) != name:
        return distinct(name or "rdma", text)
    return name


def distinct(name: str, mark: str) -> str:
    """Returns a variant of `name`, made from `mark`, for a device whose name is taken."""
    digest = hashlib.sha256(mark.encode(errors="surrogateescape")).hexdigest()[:8]
    return f"{name[: _MAX_LENGTH - 9].rstrip('-')}-{digest}"
