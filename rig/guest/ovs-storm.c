/*
 * A boot storm: creates taps, sets them up and adds them to a bridge, one at a time.
 *
 *   ovs-storm BRIDGE PORTS vsctl|rpc open|closed forward|silent
 *
 * vsctl runs ovs-vsctl for each port; rpc sends the same change to ovsdb-server directly.
 * An open tap has carrier, as a running VM's has. With `forward`, each new tap sends frames of
 * type 0x88b5 until one comes out of the tap `sink`, which takes a flow that the caller adds.
 *
 * Prints "ready MS" for each port, "storm MS", and "holder PID": the process that keeps the taps.
 */
#include <err.h>
#include <fcntl.h>
#include <linux/if_ether.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
	SINK_OFPORT = 60000,
	RESEND_MS = 5,
	GIVE_UP_MS = 120000,
	/* IPv6 announces a link's address one to two seconds after the link comes up. */
	SETTLE_MS = 2500,
	/* Above any next_cfg that setting up the bridge has used. */
	FIRST_CFG = 1000,
};

static const char *bridge;
static FILE *database;

static double now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

/* Returns the tap's descriptor, or -1 if it is not to stay open. */
static int create_tap(const char *name, bool stay_open)
{
	struct ifreq request = { .ifr_flags = IFF_TAP | IFF_NO_PI };
	int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
	int control = socket(AF_INET, SOCK_DGRAM, 0);

	snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", name);
	if (tap < 0 || ioctl(tap, TUNSETIFF, &request))
		err(1, "cannot create %s", name);
	if (!stay_open) {
		if (ioctl(tap, TUNSETPERSIST, 1))
			err(1, "cannot keep %s", name);
		close(tap);
		tap = -1;
	}
	if (ioctl(control, SIOCGIFFLAGS, &request))
		err(1, "cannot read the flags of %s", name);
	request.ifr_flags |= IFF_UP;
	if (ioctl(control, SIOCSIFFLAGS, &request))
		err(1, "cannot set %s up", name);
	close(control);
	return tap;
}

static void start_vsctl(const char *name, int ofport)
{
	char request[32];
	const char *argv[] = { "ovs-vsctl", "add-port", bridge, name, ofport ? "--" : NULL,
			       "set", "Interface", name, request, NULL };
	pid_t child;

	snprintf(request, sizeof(request), "ofport_request=%d", ofport);
	if (posix_spawnp(&child, argv[0], NULL, NULL, (char **)argv, environ))
		errx(1, "cannot run ovs-vsctl");
}

static void finish_vsctl(void)
{
	int status;

	if (wait(&status) < 0 || status)
		errx(1, "ovs-vsctl failed");
}

static void connect_database(void)
{
	struct sockaddr_un address = { AF_UNIX, "/run/openvswitch/db.sock" };
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	if (connect(fd, (struct sockaddr *)&address, sizeof(address)))
		err(1, "cannot connect to %s", address.sun_path);
	database = fdopen(fd, "r");
}

/* One transaction adds the port, and a second waits until ovs-vswitchd has caught up. */
static void start_rpc(const char *name, int cfg)
{
	dprintf(fileno(database),
		"{\"id\":1,\"method\":\"transact\",\"params\":[\"Open_vSwitch\","
		"{\"op\":\"insert\",\"table\":\"Interface\",\"uuid-name\":\"i\","
		"\"row\":{\"name\":\"%1$s\"}},"
		"{\"op\":\"insert\",\"table\":\"Port\",\"uuid-name\":\"p\","
		"\"row\":{\"name\":\"%1$s\",\"interfaces\":[\"named-uuid\",\"i\"]}},"
		"{\"op\":\"mutate\",\"table\":\"Bridge\",\"where\":[[\"name\",\"==\",\"%2$s\"]],"
		"\"mutations\":[[\"ports\",\"insert\",[\"named-uuid\",\"p\"]]]},"
		"{\"op\":\"update\",\"table\":\"Open_vSwitch\",\"where\":[],"
		"\"row\":{\"next_cfg\":%3$d}}]}"
		"{\"id\":2,\"method\":\"transact\",\"params\":[\"Open_vSwitch\","
		"{\"op\":\"wait\",\"table\":\"Open_vSwitch\",\"where\":[],\"timeout\":%4$d,"
		"\"columns\":[\"cur_cfg\"],\"until\":\"==\",\"rows\":[{\"cur_cfg\":%3$d}]}]}",
		name, bridge, cfg, GIVE_UP_MS);
}

static void read_reply(void)
{
	char reply[1024] = "";
	size_t length = 0;
	int depth = 0;

	do {
		int c = getc(database);

		if (c == EOF || length == sizeof(reply) - 1)
			errx(1, "bad reply from ovsdb-server: %s", reply);
		reply[length++] = c;
		depth += (c == '{') - (c == '}');
	} while (depth);
	if (strstr(reply, "\"error\":\""))
		errx(1, "ovsdb-server refused a port: %s", reply);
}

static void await_forwarding(int tap, int sink, int number)
{
	unsigned char frame[ETH_ZLEN] = { 2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2, 0x88, 0xb5 };
	unsigned char received[ETH_FRAME_LEN];
	struct pollfd readable = { .fd = sink, .events = POLLIN };
	double deadline_ms = now_ms() + GIVE_UP_MS;
	ssize_t bytes;

	memcpy(frame + ETH_HLEN, &number, sizeof(number));
	while (now_ms() < deadline_ms) {
		if (write(tap, frame, sizeof(frame)) < 0)
			err(1, "cannot send on port %d", number);
		poll(&readable, 1, RESEND_MS);
		while ((bytes = read(sink, received, sizeof(received))) > 0)
			if (bytes == sizeof(frame) && !memcmp(received, frame, sizeof(frame)))
				return;
	}
	errx(1, "port %d never forwarded", number);
}

static void leave_holder(void)
{
	pid_t holder;

	fflush(stdout);
	holder = fork();
	if (holder < 0)
		err(1, "cannot fork");
	if (!holder) {
		close(STDOUT_FILENO);
		close(STDERR_FILENO);
		pause();
	}
	printf("holder %d\n", holder);
}

int main(int argc, char **argv)
{
	if (argc != 6)
		errx(2, "usage: ovs-storm BRIDGE PORTS vsctl|rpc open|closed forward|silent");

	int ports = atoi(argv[2]), sink = -1;
	bool rpc = !strcmp(argv[3], "rpc"), stay_open = !strcmp(argv[4], "open");
	bool forward = !strcmp(argv[5], "forward");
	struct rlimit files = { ports + 64, ports + 64 };

	bridge = argv[1];
	if (forward && !stay_open)
		errx(2, "a closed tap cannot send");
	if (setrlimit(RLIMIT_NOFILE, &files))
		err(1, "cannot allow %d open taps", ports);
	if (forward) {
		sink = create_tap("sink", true);
		start_vsctl("sink", SINK_OFPORT);
		finish_vsctl();
	}
	if (rpc)
		connect_database();

	double storm_ms = now_ms();

	for (int i = 0; i < ports; i++) {
		char name[IFNAMSIZ];

		snprintf(name, sizeof(name), "tap%d", i);

		int tap = create_tap(name, stay_open);
		double added_ms = now_ms();

		if (rpc)
			start_rpc(name, FIRST_CFG + i);
		else
			start_vsctl(name, 0);
		if (forward) {
			await_forwarding(tap, sink, i);
			printf("ready %.3f\n", now_ms() - added_ms);
		}
		if (rpc) {
			read_reply();
			read_reply();
		} else {
			finish_vsctl();
		}
	}
	printf("storm %.3f\n", now_ms() - storm_ms);
	usleep(SETTLE_MS * 1000);
	leave_holder();
	return 0;
}
