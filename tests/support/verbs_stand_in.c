/* A stand-in for libibverbs, on a machine with no RDMA. It is compiled against the real header.
 *
 * Each queue pair is a named pipe in the directory $WIRE, named after its LID. A Unix datagram socket
 * would hold only 10 datagrams, where a NIC holds one for each posted buffer. The file
 * $WIRE/LID.mtu, if there is one, holds the largest datagram that passes that LID's switch port.
 * $WIRE/LID.loss holds the percentage of the datagrams to that LID that are lost. With 1 in
 * $WIRE/LID.grh the port needs a global route header, and with an errno in $WIRE/LID.refuse it
 * makes no address handles. A port's GID is fe80::LID.
 * Connected queue pairs move no data. Their writes end when a link of $WIRE/LID.gbps (by default
 * 400) would have carried them, and $WIRE/LID.connected exists while a port has such a pair.
 * $DEVICES lists the devices as "name=LID,name=LID". Only the lab runs the real library.
 */
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova
#define ROUTING 40
#define DEPTH 1024
#define NEW(type) calloc(1, sizeof(type))

struct device { struct ibv_device base; int lid; };
struct address { struct ibv_ah base; int lid, global; union ibv_gid gid; };
/* A probe is all zeros after its header, so only its first bytes and its size travel. */
struct datagram { uint32_t lid, from, to, key, global, size; char data[64]; };
struct connection { struct ibv_qp base; int gbps, depth, posted; };
struct queue {
	struct ibv_cq base;
	int connected, first, last;
	double busy_until;
	struct { uint64_t id; double at; struct connection *pair; int writes; } ends[DEPTH];
};
struct path { char text[256]; };
struct context {
	struct ibv_context base;
	int lid, pipe, sent, first, last;
	uint32_t number, key;
	struct { uint64_t id; struct ibv_sge room; } posted[DEPTH];
};

static struct path wire(int lid)
{
	struct path address;
	snprintf(address.text, sizeof address.text, "%s/%d", getenv("WIRE"), lid);
	return address;
}

static int setting(int lid, const char *name, int otherwise)
{
	char path[256];
	int value = otherwise;
	snprintf(path, sizeof path, "%s/%d.%s", getenv("WIRE"), lid, name);
	FILE *file = fopen(path, "r");
	if (file) {
		if (fscanf(file, "%d", &value) != 1)
			value = otherwise;
		fclose(file);
	}
	return value;
}

static int passes(int lid, size_t size) { return size <= setting(lid, "mtu", 4096); }

static union ibv_gid gid_of(int lid)
{
	return (union ibv_gid){.raw = {0xfe, 0x80, [14] = lid >> 8, lid & 0xff}};
}

static struct path connected(struct ibv_qp *qp)
{
	struct path name = wire(((struct context *)qp->context)->lid);
	strcat(name.text, ".connected");
	return name;
}

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static int post_writes(struct connection *pair, struct ibv_send_wr *wr)
{
	struct queue *q = (void *)pair->base.send_cq;
	double at = now();
	if (q->busy_until < at)
		q->busy_until = at;
	for (int writes = 1; wr; wr = wr->next, writes++) {
		if (wr->opcode != IBV_WR_RDMA_WRITE || pair->base.state != IBV_QPS_RTS)
			return EINVAL;
		if (++pair->posted > pair->depth)
			return ENOMEM;
		q->busy_until += wr->sg_list->length * 8e-9 / (double)pair->gbps;
		if (wr->send_flags & IBV_SEND_SIGNALED)
			q->ends[q->last++ % DEPTH] = (typeof(q->ends[0])){wr->wr_id, q->busy_until, pair, writes};
	}
	return 0;
}

static int poll_writes(struct queue *q, int most, struct ibv_wc *wc)
{
	int n = 0;
	for (double at = now(); n < most && q->first < q->last && q->ends[q->first % DEPTH].at <= at; q->first++) {
		q->ends[q->first % DEPTH].pair->posted -= q->ends[q->first % DEPTH].writes;
		wc[n++] = (struct ibv_wc){.wr_id = q->ends[q->first % DEPTH].id};
	}
	return n;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	if (qp->qp_type == IBV_QPT_RC)
		return post_writes((void *)qp, wr);
	struct context *c = (void *)qp->context;
	struct datagram d = {c->lid, c->number, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey};
	struct address *address = (void *)wr->wr.ud.ah;
	int lid = address->lid;
	d.global = address->global;
	char data[4096];
	size_t size = 0;
	if (wr->opcode != IBV_WR_SEND || qp->state != IBV_QPS_RTS)
		return EINVAL;
	for (int n = 0; n < wr->num_sge; size += wr->sg_list[n++].length)
		memcpy(data + size, (void *)wr->sg_list[n].addr, wr->sg_list[n].length);
	union ibv_gid gid = gid_of(lid);
	int taken = d.global ? !memcmp(&gid, &address->gid, sizeof gid) : !setting(lid, "grh", 0);
	if (taken && passes(c->lid, size) && passes(lid, size) && random() % 100 >= setting(lid, "loss", 0)) {
		int to = open(wire(lid).text, O_WRONLY | O_NONBLOCK);
		memcpy(d.data, data, sizeof d.data);
		d.size = size;
		if (to >= 0) {
			(void)!write(to, &d, sizeof d);
			close(to);
		}
	}
	c->sent++;
	return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct context *c = (void *)qp->context;
	c->posted[c->last % DEPTH].id = wr->wr_id;
	c->posted[c->last++ % DEPTH].room = *wr->sg_list;
	return 0;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *wc)
{
	struct context *c = (void *)cq->context;
	struct datagram d;
	int n = 0;
	if (((struct queue *)cq)->connected)
		return poll_writes((void *)cq, most, wc);
	for (; !cq->channel && n < most && c->sent; c->sent--)
		wc[n++] = (struct ibv_wc){.opcode = IBV_WC_SEND};
	while (cq->channel && n < most && read(c->pipe, &d, sizeof d) > 0) {
		if (d.to != c->number || d.key != c->key || c->first == c->last)
			continue;
		memcpy((char *)c->posted[c->first % DEPTH].room.addr + ROUTING, d.data, sizeof d.data);
		/* Without a header, a NIC leaves that part of the buffer undefined. */
		struct ibv_grh header = {.sgid = gid_of(d.global ? d.lid : 0xdead)};
		memcpy((char *)c->posted[c->first % DEPTH].room.addr, &header, ROUTING);
		wc[n++] = (struct ibv_wc){.wr_id = c->posted[c->first++ % DEPTH].id, .opcode = IBV_WC_RECV,
					  .byte_len = ROUTING + d.size, .src_qp = d.from, .slid = d.lid,
					  .wc_flags = d.global ? IBV_WC_GRH : 0};
	}
	return n;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited) { return 0; }

struct ibv_device **ibv_get_device_list(int *count)
{
	struct ibv_device **list = calloc(64, sizeof *list);
	const char *text = getenv("DEVICES");
	for (int n = 0, used = 0; *text; n++, text += used + (text[used] == ',')) {
		struct device *d = NEW(struct device);
		sscanf(text, "%63[^=]=%d%n", d->base.name, &d->lid, &used);
		list[n] = &d->base;
	}
	return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct context *c = NEW(struct context);
	struct path own = wire(c->lid = ((struct device *)device)->lid);
	unlink(own.text);
	if (mkfifo(own.text, 0600) || (c->pipe = open(own.text, O_RDWR | O_NONBLOCK)) < 0)
		return NULL;
	srandom(c->lid);
	c->base.async_fd = eventfd(0, 0);
	c->base.ops.poll_cq = poll_cq;
	c->base.ops.req_notify_cq = req_notify_cq;
	c->base.ops.post_send = post_send;
	c->base.ops.post_recv = post_recv;
	return &c->base;
}

int ibv_close_device(struct ibv_context *context)
{
	struct context *c = (void *)context;
	struct path own = wire(c->lid);
	close(c->pipe);
	close(context->async_fd);
	return unlink(own.text);
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *found)
{
	((struct ibv_port_attr *)found)->lid = ((struct context *)context)->lid;
	((struct ibv_port_attr *)found)->active_mtu = IBV_MTU_4096;
	if (setting(((struct context *)context)->lid, "grh", 0))
		((struct ibv_port_attr *)found)->flags = IBV_QPF_GRH_REQUIRED;
	return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	*gid = gid_of(((struct context *)context)->lid);
	return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct ibv_comp_channel *channel = NEW(*channel);
	channel->fd = ((struct context *)context)->pipe;
	return channel;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *own,
			     struct ibv_comp_channel *channel, int vector)
{
	struct ibv_cq *cq = NEW(struct queue);
	cq->context = context;
	cq->channel = channel;
	return cq;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
	struct ibv_qp *qp = NEW(struct connection);
	qp->context = wanted->recv_cq->context;
	qp->send_cq = wanted->send_cq;
	if ((qp->qp_type = wanted->qp_type) == IBV_QPT_RC) {
		((struct queue *)qp->send_cq)->connected = 1;
		((struct connection *)qp)->depth = wanted->cap.max_send_wr;
		close(creat(connected(qp).text, 0600));
		return qp;
	}
	qp->qp_num = ((struct context *)qp->context)->number = 2 + getpid() % 60000;
	return wanted->qp_type == IBV_QPT_UD ? qp : NULL;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask)
{
	if (mask & IBV_QP_QKEY)
		((struct context *)qp->context)->key = wanted->qkey;
	if (wanted->qp_state != qp->state + 1 || (mask & IBV_QP_PORT && wanted->port_num != 1))
		return EINVAL;
	if (mask & IBV_QP_AV) {
		int own = setting(((struct context *)qp->context)->lid, "gbps", 400);
		int peer = setting(wanted->ah_attr.dlid, "gbps", 400);
		((struct connection *)qp)->gbps = own < peer ? own : peer;
	}
	qp->state = wanted->qp_state;
	return 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *wanted)
{
	int lid = ((struct context *)pd->context)->lid;
	if ((errno = setting(lid, "refuse", !wanted->is_global && setting(lid, "grh", 0) ? EINVAL : 0)))
		return NULL;
	struct address *address = NEW(*address);
	address->global = wanted->is_global;
	address->gid = wanted->grh.dgid;
	address->lid = wanted->dlid;
	return &address->base;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = NEW(*pd);
	pd->context = context;
	return pd;
}

const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *at, size_t size, int access) { return NEW(struct ibv_mr); }
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *at, size_t size, uint64_t iova, unsigned access) { return NEW(struct ibv_mr); }
int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **own) { return 0; }
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) { return -1; }
void ibv_ack_async_event(struct ibv_async_event *event) {}
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
void ibv_free_device_list(struct ibv_device **list) { free(list); }

#define FREES(name, type) int name(struct type *it) { free(it); return 0; }
FREES(ibv_dealloc_pd, ibv_pd)
FREES(ibv_dereg_mr, ibv_mr)
FREES(ibv_destroy_ah, ibv_ah)
FREES(ibv_destroy_comp_channel, ibv_comp_channel)
FREES(ibv_destroy_cq, ibv_cq)

int ibv_destroy_qp(struct ibv_qp *qp)
{
	if (qp->qp_type == IBV_QPT_RC)
		unlink(connected(qp).text);
	free(qp);
	return 0;
}
