"""The cluster's devices, their health and their holders, as `rdma-dra status` shows them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from dra_driver.controller.cache import claims, nodes
from dra_driver.controller.cache.claims import Claim, Result
from dra_driver.controller.cache.informers import OUR_SLICES
from dra_driver.controller.cache.nodes import Nic, Node, Slice
from dra_driver.kube.client import CLAIMS, NODES, SLICES, Client, Object
from dra_driver.model import Fault, Reason, device_of

_Holds = Sequence[tuple[Claim, Result]]
_UNLISTED = Fault(Reason.GONE, "a claim holds it, but the node no longer publishes it")


def fetch(client: Client, only: str | None = None) -> list[Object]:
    """Returns each node that publishes a slice or has a claim allocated. It needs no controller."""
    selector = f"{OUR_SLICES},spec.nodeName={only}" if only else OUR_SLICES
    slices: dict[str, list[Slice]] = defaultdict(list)
    for each in map(nodes.read_slice, client.list(SLICES, fieldSelector=selector)):
        slices[each.node].append(each)
    holds: dict[str, list[tuple[Claim, Result]]] = defaultdict(list)
    for claim in filter(None, map(claims.read_claim, client.list(CLAIMS))):
        for result in claim.results:
            holds[result.node].append((claim, result))
    items = client.list(NODES, fieldSelector=f"metadata.name={only}" if only else "")
    known = {item["metadata"]["name"]: nodes.read_node(item) for item in items}
    names = slices.keys() | holds.keys()
    if only:
        names = {only} & (names | known.keys())
    return [_node(name, known.get(name), slices[name], holds[name]) for name in sorted(names)]


def _node(name: str, node: Node | None, slices: Sequence[Slice], holds: _Holds) -> Object:
    absence = nodes.absence(name, node, published=bool(slices))
    nics = nodes.nics_of(slices)
    by_device: dict[str, list[tuple[Claim, Result]]] = defaultdict(list)
    for claim, result in holds:
        device = device_of(result.unit)
        by_device[device].append((claim, result))
        nics.setdefault(device, Nic(device, fault=_UNLISTED))
    devices = [_device(nics[each], by_device[each], absence) for each in sorted(nics)]
    return {"name": name, **_health(absence), "devices": devices}


def _device(nic: Nic, holds: _Holds, absence: tuple[str, str] | None) -> Object:
    fault = (str(nic.fault.reason), nic.fault.message) if nic.fault else None
    return {
        "name": nic.name,
        "rdmaDevice": nic.rdma_device,
        "ifName": nic.netdev,
        "group": nic.group,
        "linkLayer": nic.link_layer,
        "rateGbps": nic.rate_gbps,
        "role": nic.role,
        "rail": nic.rail,
        "simulated": nic.simulated,
        **_health(absence or fault),
        "shares": nic.shares if nic.fault is not _UNLISTED else None,
        "holders": list(_holders(nic, holds)),
    }


def _health(problem: tuple[str, str] | None) -> Object:
    reason, message = problem or ("", "")
    return {"healthy": not problem, "reason": reason, "message": message}


def _holders(nic: Nic, holds: _Holds) -> Iterable[Object]:
    for claim, result in holds:
        pods = [str(pod) for pod in claim.pods]
        yield {"claim": str(claim.ref), "pods": pods, "adminAccess": result.admin}
    for holder in nic.holders:
        yield {"resourceName": holder.resource_name, "pods": [str(pod) for pod in holder.pods]}
