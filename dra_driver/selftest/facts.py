"""What the report says of a NIC. None of it tells one NIC from another of the same model."""

from collections.abc import Mapping

from dra_driver.model import Value


def of(attributes: Mapping[str, Value]) -> dict[str, str]:
    """Leaves out what is not known."""
    model = ":".join(str(attributes[k]) for k in ("vendorID", "deviceID") if attributes.get(k))
    found = {
        "model": model + " VF" * bool(attributes.get("isVF")),
        "driver": attributes.get("kernelDriver"),
        "firmware": attributes.get("firmware"),
        "linkLayer": attributes.get("linkLayer"),
        "rateGbps": attributes.get("rateGbps"),
    }
    return {key: str(value) for key, value in found.items() if value}
