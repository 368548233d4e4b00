"""The parts of <infiniband/verbs.h> that the prober uses. A test compares them with that header.

A structure that the library allocates is cut short after the last field that we read.
"""

from ctypes import Structure, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p


class ibv_context(Structure):
    """ibv_context points to four verbs that are inline in C, and so have no exported symbol."""

    _fields_ = (
        ("_before", c_void_p * 12),
        ("poll_cq", c_void_p),
        ("req_notify_cq", c_void_p),
        ("_between", c_void_p * 12),
        ("post_send", c_void_p),
        ("post_recv", c_void_p),
        ("_after", c_void_p * 5),
        ("cmd_fd", c_int),
        ("async_fd", c_int),
    )


class ibv_port_attr(Structure):
    _fields_ = (
        ("state", c_int),
        ("max_mtu", c_int),
        ("active_mtu", c_int),
        ("_between", c_uint8 * 22),
        ("lid", c_uint16),
        ("_link", c_uint8 * 11),
        ("flags", c_uint8),
        ("_after", c_uint8 * 80),  # Later releases of the library have added fields.
    )


class ibv_comp_channel(Structure):
    _fields_ = (("context", c_void_p), ("fd", c_int))


class ibv_mr(Structure):
    _fields_ = (
        ("_before", c_void_p * 3),
        ("length", c_size_t),
        ("handle", c_uint32),
        ("lkey", c_uint32),
        ("rkey", c_uint32),
    )


class ibv_qp(Structure):
    _fields_ = (("_before", c_void_p * 6), ("handle", c_uint32), ("qp_num", c_uint32))


class ibv_qp_init_attr(Structure):
    _fields_ = (
        ("qp_context", c_void_p),
        ("send_cq", c_void_p),
        ("recv_cq", c_void_p),
        ("srq", c_void_p),
        ("max_send_wr", c_uint32),
        ("max_recv_wr", c_uint32),
        ("max_send_sge", c_uint32),
        ("max_recv_sge", c_uint32),
        ("max_inline_data", c_uint32),
        ("qp_type", c_int),
        ("sq_sig_all", c_int),
    )


class ibv_ah_attr(Structure):
    _fields_ = (
        ("dgid", c_uint64 * 2),
        ("flow_label", c_uint32),
        ("sgid_index", c_uint8),
        ("hop_limit", c_uint8),
        ("traffic_class", c_uint8),
        ("dlid", c_uint16),
        ("sl", c_uint8),
        ("src_path_bits", c_uint8),
        ("static_rate", c_uint8),
        ("is_global", c_uint8),
        ("port_num", c_uint8),
    )


class ibv_qp_attr(Structure):
    _fields_ = (
        ("qp_state", c_int),
        ("cur_qp_state", c_int),
        ("path_mtu", c_int),
        ("path_mig_state", c_int),
        ("qkey", c_uint32),
        ("rq_psn", c_uint32),
        ("sq_psn", c_uint32),
        ("dest_qp_num", c_uint32),
        ("qp_access_flags", c_uint32),
        ("_cap", c_uint32 * 5),
        ("ah_attr", ibv_ah_attr),
        ("alt_ah_attr", ibv_ah_attr),
        ("pkey_index", c_uint16),
        ("_limits", c_uint8 * 7),
        ("port_num", c_uint8),
        ("timeout", c_uint8),
        ("retry_cnt", c_uint8),
        ("_after", c_uint32 * 2),
    )


class ibv_sge(Structure):
    _fields_ = (("addr", c_uint64), ("length", c_uint32), ("lkey", c_uint32))


class ibv_recv_wr(Structure):
    _fields_ = (("wr_id", c_uint64), ("next", c_void_p), ("sg_list", c_void_p), ("num_sge", c_int))


class ibv_send_wr(Structure):
    _fields_ = (
        ("wr_id", c_uint64),
        ("next", c_void_p),
        ("sg_list", c_void_p),
        ("num_sge", c_int),
        ("opcode", c_int),
        ("send_flags", c_uint32),
        ("imm_data", c_uint32),
        ("ah", c_void_p),
        ("remote_qpn", c_uint32),
        ("remote_qkey", c_uint32),
        ("_after", c_uint64 * 9),
    )


class ibv_send_wr_rdma(Structure):
    """ibv_send_wr_rdma is an ibv_send_wr with the other member of its union."""

    _fields_ = (
        *ibv_send_wr._fields_[:7],
        ("remote_addr", c_uint64),
        ("rkey", c_uint32),
        ("_after", c_uint64 * 9),
    )


class ibv_wc(Structure):
    _fields_ = (
        ("wr_id", c_uint64),
        ("status", c_int),
        ("opcode", c_int),
        ("vendor_err", c_uint32),
        ("byte_len", c_uint32),
        ("imm_data", c_uint32),
        ("qp_num", c_uint32),
        ("src_qp", c_uint32),
        ("wc_flags", c_uint32),
        ("pkey_index", c_uint16),
        ("slid", c_uint16),
        ("sl", c_uint8),
    )


class ibv_async_event(Structure):
    _fields_ = (("element", c_void_p), ("event_type", c_int))


IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_RELAXED_ORDERING = 1, 2, 1 << 20
IBV_QPF_GRH_REQUIRED = 1
IBV_WC_GRH = 1
IBV_QPT_RC, IBV_QPT_UD = 2, 4
IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS = 1, 2, 3
IBV_QP_STATE, IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_QKEY = 1 << 0, 1 << 4, 1 << 5, 1 << 6
IBV_QP_ACCESS_FLAGS, IBV_QP_AV, IBV_QP_PATH_MTU, IBV_QP_TIMEOUT = 1 << 3, 1 << 7, 1 << 8, 1 << 9
IBV_QP_RETRY_CNT, IBV_QP_RNR_RETRY, IBV_QP_RQ_PSN = 1 << 10, 1 << 11, 1 << 12
IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_MIN_RNR_TIMER, IBV_QP_SQ_PSN = 1 << 13, 1 << 15, 1 << 16
IBV_QP_MAX_DEST_RD_ATOMIC, IBV_QP_DEST_QPN = 1 << 17, 1 << 20
IBV_WR_RDMA_WRITE, IBV_WR_SEND = 0, 2
IBV_SEND_SIGNALED = 2
IBV_EVENT_CQ_ERR, IBV_EVENT_QP_FATAL, IBV_EVENT_DEVICE_FATAL = 0, 1, 8
