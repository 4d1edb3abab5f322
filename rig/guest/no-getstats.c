/*
 * Preloaded, makes the kernel look like one from before RTM_GETSTATS. Such a request is given a
 * type that no kernel knows, so the refusal is the kernel's own.
 */
#include <linux/rtnetlink.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { UNKNOWN_GET_REQUEST = 0x7ffe };

static void disguise(int fd, void *data, size_t bytes)
{
	struct nlmsghdr *message = data;
	int domain = 0, protocol = -1;
	socklen_t size = sizeof(int);

	getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size);
	getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &size);
	if (domain == AF_NETLINK && protocol == NETLINK_ROUTE && bytes >= sizeof(*message) &&
	    message->nlmsg_type == RTM_GETSTATS)
		message->nlmsg_type = UNKNOWN_GET_REQUEST;
}

ssize_t send(int fd, const void *data, size_t bytes, int flags)
{
	disguise(fd, (void *)data, bytes);
	return syscall(SYS_sendto, fd, data, bytes, flags, NULL, 0);
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	for (size_t i = 0; i < message->msg_iovlen; i++)
		disguise(fd, message->msg_iov[i].iov_base, message->msg_iov[i].iov_len);
	return syscall(SYS_sendmsg, fd, message, flags);
}
