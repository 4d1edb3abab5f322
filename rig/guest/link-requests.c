/*
 * Times one rtnetlink request of each kind, for one device.
 *
 *   link-requests DEVICE
 *
 * Prints "KIND MICROSECONDS REPLY_BYTES" for each: the time from sending a request to having read
 * its reply, as the median of several rounds in which the kinds take turns. Then prints
 * "ip6_out_requests N", one of the IPv6 sums, as the kernel reports it in RTM_GETLINK.
 */
#include <err.h>
#include <inttypes.h>
#include <net/if.h>
#include <linux/rtnetlink.h>
#include <netlink/msg.h>
#include <netlink/netlink.h>
#include <netlink/route/link.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 15, REQUESTS_PER_ROUND = 100 };

struct kind {
	const char *name;
	struct nl_msg *request;
	double us[ROUNDS];
	ssize_t reply_bytes;
};

static struct nl_msg *request(int type, void *header, size_t bytes)
{
	struct nl_msg *message = nlmsg_alloc_simple(type, NLM_F_REQUEST);

	if (!message || nlmsg_append(message, header, bytes, NLMSG_ALIGNTO))
		errx(1, "out of memory");
	return message;
}

static struct nl_msg *get_link(int ifindex, uint32_t filter)
{
	struct ifinfomsg header = { .ifi_index = ifindex };
	struct nl_msg *message = request(RTM_GETLINK, &header, sizeof(header));

	if (nla_put_u32(message, IFLA_EXT_MASK, filter))
		errx(1, "out of memory");
	return message;
}

static struct nl_msg *get_stats(int ifindex)
{
	struct if_stats_msg header = {
		.ifindex = ifindex,
		.filter_mask = IFLA_STATS_FILTER_BIT(IFLA_STATS_LINK_64),
	};

	return request(RTM_GETSTATS, &header, sizeof(header));
}

static double now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

/* The reply is not parsed, since it is the kernel's cost that is wanted. */
static void time_round(struct nl_sock *sock, struct kind *kind, int round)
{
	static struct nlmsghdr reply[512];
	double started_us = now_us();

	for (int i = 0; i < REQUESTS_PER_ROUND; i++) {
		if (nl_send(sock, kind->request) < 0)
			errx(1, "cannot send %s", kind->name);
		kind->reply_bytes = recv(nl_socket_get_fd(sock), reply, sizeof(reply), 0);
		if (kind->reply_bytes < NLMSG_HDRLEN || reply->nlmsg_type == NLMSG_ERROR)
			errx(1, "the kernel refuses %s", kind->name);
	}
	kind->us[round] = (now_us() - started_us) / REQUESTS_PER_ROUND;
}

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv)
{
	if (argc != 2)
		errx(2, "usage: link-requests DEVICE");

	int ifindex = if_nametoindex(argv[1]);
	struct nl_sock *sock = nl_socket_alloc();
	struct rtnl_link *link;
	struct kind kinds[] = {
		{ .name = "getlink", .request = get_link(ifindex, 0) },
		{ .name = "getlink_skip_stats", .request = get_link(ifindex, RTEXT_FILTER_SKIP_STATS) },
		{ .name = "getstats", .request = get_stats(ifindex) },
	};
	const struct kind *end = kinds + sizeof(kinds) / sizeof(*kinds);

	if (!ifindex)
		err(1, "%s", argv[1]);
	if (!sock || nl_connect(sock, NETLINK_ROUTE))
		errx(1, "cannot open a netlink socket");
	for (int round = 0; round < ROUNDS; round++)
		for (struct kind *kind = kinds; kind < end; kind++)
			time_round(sock, kind, round);
	for (struct kind *kind = kinds; kind < end; kind++) {
		qsort(kind->us, ROUNDS, sizeof(*kind->us), compare);
		printf("%s %.2f %zd\n", kind->name, kind->us[ROUNDS / 2], kind->reply_bytes);
		nlmsg_free(kind->request);
	}

	if (rtnl_link_get_kernel(sock, ifindex, NULL, &link))
		errx(1, "cannot read %s", argv[1]);
	printf("ip6_out_requests %" PRIu64 "\n", rtnl_link_get_stat(link, RTNL_LINK_IP6_OUTPKTS));
	rtnl_link_put(link);
	nl_socket_free(sock);
	return 0;
}
