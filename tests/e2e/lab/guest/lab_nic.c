// SPDX-License-Identifier: GPL-2.0-only
/*
 * A stand-in for a real NIC's driver. It gives one of a guest's netdevs the DCB, ethtool and devlink
 * calls that virtio lacks, so that the kernel encodes the replies. Tests set the answers in
 * /sys/module/lab_nic/parameters. The module cannot be unloaded, since the netdev points into it.
 */
#include <linux/ethtool.h>
#include <linux/module.h>
#include <linux/netdevice.h>
#include <linux/rtnetlink.h>
#include <linux/unaligned.h>
#include <net/dcbnl.h>
#include <net/devlink.h>

static char *netdev = "rdma0";
static unsigned int pfc = 1 << 3;
static unsigned int receive_power = 10000; /* of the last of four lanes, in 0.1 uW */
static unsigned int uncorrected_step; /* how many blocks each reading adds */
static unsigned int calls;
module_param(netdev, charp, 0444);
module_param(pfc, uint, 0644);
module_param(receive_power, uint, 0644);
module_param(uncorrected_step, uint, 0644);
module_param(calls, uint, 0444);

static struct ethtool_ops ethtool_ops;
static u64 uncorrected;

static int get_pfc(struct net_device *dev, struct ieee_pfc *reply)
{
	calls++;
	reply->pfc_cap = 8;
	reply->pfc_en = pfc;
	return 0;
}

static const struct dcbnl_rtnl_ops dcb_ops = { .ieee_getpfc = get_pfc };

static void get_pause(struct net_device *dev, struct ethtool_pauseparam *reply)
{
	calls++;
	reply->rx_pause = 1;
}

static void get_pause_stats(struct net_device *dev, struct ethtool_pause_stats *reply)
{
	reply->tx_pause_frames = 11;
	reply->rx_pause_frames = 12;
}

static int get_fec(struct net_device *dev, struct ethtool_fecparam *reply)
{
	calls++;
	reply->fec = reply->active_fec = ETHTOOL_FEC_RS;
	return 0;
}

static void get_fec_stats(struct net_device *dev, struct ethtool_fec_stats *reply)
{
	/* One count is given by lane, which the kernel adds up. */
	reply->corrected_blocks.lanes[0] = 300;
	reply->corrected_blocks.lanes[1] = 400;
	reply->uncorrectable_blocks.total = uncorrected += uncorrected_step;
	reply->corrected_bits.total = 5000000000ULL;
}

/* The module is a CMIS one with four lanes. */
static int get_module_page(struct net_device *dev, const struct ethtool_module_eeprom *request,
			   struct netlink_ext_ack *extack)
{
	u8 page[256] = { 0x18, 0x50 };
	int lane;

	calls++;
	put_unaligned_be16(45 * 256 + 128, page + 14);
	switch (request->page) {
	case 0:
		memcpy(page + 166, "LAB0001         ", 16);
		break;
	case 1:
		page[159] = 0x03; /* It measures heat and voltage, */
		page[160] = 0x07; /* and bias and both powers. */
		break;
	case 2:
		put_unaligned_be16(70 * 256, page + 132);
		put_unaligned_be16(1000, page + 198);
		break;
	case 0x11:
		for (lane = 0; lane < 4; lane++) {
			put_unaligned_be16(12000, page + 154 + 2 * lane);
			put_unaligned_be16(lane == 3 ? receive_power : 10000, page + 186 + 2 * lane);
		}
		break;
	default:
		return -EINVAL;
	}
	memcpy(request->data, page + request->offset, request->length);
	return request->length;
}

static const char names[][ETH_GSTRING_LEN] = { "rx_prio3_pause_duration", "tx_prio3_pause_duration" };

static int count_strings(struct net_device *dev, int set)
{
	return set == ETH_SS_STATS ? ARRAY_SIZE(names) : -EOPNOTSUPP;
}

static void get_strings(struct net_device *dev, u32 set, u8 *reply)
{
	memcpy(reply, names, sizeof(names));
}

static void get_stats(struct net_device *dev, struct ethtool_stats *request, u64 *reply)
{
	calls++;
	reply[0] = 2500000;
	reply[1] = 500000;
}

static const struct devlink_ops devlink_ops;
static const struct devlink_health_reporter_ops reporter_ops = { .name = "fw_fatal" };

static int __init lab_nic_init(void)
{
	struct net_device *dev = dev_get_by_name(&init_net, netdev);
	struct devlink_health_reporter *reporter;
	struct devlink *devlink;

	if (!dev)
		return -ENODEV;
	devlink = devlink_alloc(&devlink_ops, 0, dev->dev.parent);
	if (!devlink)
		return -ENOMEM;
	reporter = devlink_health_reporter_create(devlink, &reporter_ops, 0, NULL);
	if (IS_ERR(reporter))
		return PTR_ERR(reporter);
	devlink_register(devlink);
	devlink_health_report(reporter, "a test's error", NULL);

	rtnl_lock();
	ethtool_ops = *dev->ethtool_ops;
	ethtool_ops.get_pauseparam = get_pause;
	ethtool_ops.get_pause_stats = get_pause_stats;
	ethtool_ops.get_fecparam = get_fec;
	ethtool_ops.get_fec_stats = get_fec_stats;
	ethtool_ops.get_module_eeprom_by_page = get_module_page;
	ethtool_ops.get_sset_count = count_strings;
	ethtool_ops.get_strings = get_strings;
	ethtool_ops.get_ethtool_stats = get_stats;
	dev->ethtool_ops = &ethtool_ops;
	dev->dcbnl_ops = &dcb_ops;
	rtnl_unlock();
	dev_put(dev);
	return 0;
}

module_init(lab_nic_init);
MODULE_DESCRIPTION("A stand-in for a NIC's DCB, ethtool and devlink calls");
MODULE_LICENSE("GPL");
