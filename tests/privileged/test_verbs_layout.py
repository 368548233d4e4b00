"""The prober's ctypes structures, against the header that the real library is built from."""

import ctypes
import subprocess

from dra_driver.host.rdma import structures
from tests.support import packages

# Our structures are flat where the header nests.
NESTED = {
    "ibv_context": dict.fromkeys(("poll_cq", "req_notify_cq", "post_send", "post_recv"), "ops."),
    "ibv_send_wr": dict.fromkeys(("ah", "remote_qpn", "remote_qkey"), "wr.ud."),
    "ibv_send_wr_rdma": dict.fromkeys(("remote_addr", "rkey"), "wr.rdma."),
    "ibv_qp_init_attr": dict.fromkeys(
        ("max_send_wr", "max_recv_wr", "max_send_sge", "max_recv_sge", "max_inline_data"), "cap."
    ),
    "ibv_ah_attr": dict.fromkeys(
        ("dgid", "flow_label", "sgid_index", "hop_limit", "traffic_class"), "grh."
    ),
}
MADE_BY_THE_LIBRARY = ("ibv_context", "ibv_comp_channel", "ibv_mr", "ibv_qp")


def claims():
    for name, value in vars(structures).items():
        if name.startswith("IBV_"):
            yield f"{name} == {value}"
        elif name.startswith("ibv_"):
            nested, name = NESTED.get(name, {}), name.removesuffix("_rdma")
            if name not in MADE_BY_THE_LIBRARY:
                relation = "<=" if name == "ibv_port_attr" else "=="
                yield f"sizeof(struct {name}) {relation} {ctypes.sizeof(value)}"
            for field in (field for field, _ in value._fields_ if not field.startswith("_")):
                ours, path = getattr(value, field), nested.get(field, "") + field
                yield f"offsetof(struct {name}, {path}) == {ours.offset}"
                yield f"sizeof(((struct {name} *)0)->{path}) == {ours.size}"


def test_every_offset_size_and_constant_is_the_headers():
    packages.need("gcc", "libc6-dev", "libibverbs-dev")
    lines = [f'_Static_assert({claim}, "{claim}");' for claim in claims()]
    assert len(lines) > 100
    source = "\n".join(["#include <infiniband/verbs.h>", *lines])
    subprocess.run(["gcc", "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)
