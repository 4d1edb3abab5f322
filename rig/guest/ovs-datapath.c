/* Asks the kernel, not ovs-vswitchd, how a datapath dispatches its upcalls.
 *
 *   ovs-datapath show NAME               features, ids, counters and ports, as JSON
 *   ovs-datapath set-ids NAME BYTES      send a per-CPU id array of that many bytes
 *   ovs-datapath recreate NAME COUNT     try to create NAME again, with an id array
 *
 * The last two print the kernel's answer as {"errno": N}.
 */
#include <errno.h>
#include <linux/openvswitch.h>
#include <netlink/genl/ctrl.h>
#include <netlink/genl/genl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* By number, so that headers from before Linux 5.15 will do. */
enum { DP_ATTR_PER_CPU_PIDS = 8, DP_F_PER_CPU = 1 << 3 };
enum { MAX_ATTR = 31, MAX_ARRAY_BYTES = 65000 };

struct datapath {
    int ifindex;
    uint32_t features;
    int ports_seen;
};

static struct nl_sock *sock;

static _Noreturn void die(const char *what, const char *why)
{
    fprintf(stderr, "ovs-datapath: %s: %s\n", what, why);
    exit(1);
}

static struct nl_msg *request(const char *family, int version, int command, int flags, int ifindex)
{
    int id = genl_ctrl_resolve(sock, family);
    if (id < 0)
        die(family, "no such Netlink family; load the openvswitch module");
    struct nl_msg *msg = nlmsg_alloc_size(MAX_ARRAY_BYTES + 1024);
    if (!msg)
        die(family, strerror(ENOMEM));
    struct ovs_header *header =
        genlmsg_put(msg, NL_AUTO_PORT, NL_AUTO_SEQ, id, sizeof *header, flags, command, version);
    header->dp_ifindex = ifindex;
    return msg;
}

static struct nl_msg *datapath_request(int command, const char *name)
{
    struct nl_msg *msg = request(OVS_DATAPATH_FAMILY, OVS_DATAPATH_VERSION, command, 0, 0);
    nla_put_string(msg, OVS_DP_ATTR_NAME, name);
    return msg;
}

static int on_error(struct sockaddr_nl *from, struct nlmsgerr *error, void *result)
{
    (void)from;
    *(int *)result = -error->error;
    return NL_STOP;
}

static int on_end(struct nl_msg *msg, void *result)
{
    (void)msg;
    *(int *)result = 0;
    return NL_STOP;
}

/* Returns the kernel's own errno, which libnl's return values blur. */
static int transact(struct nl_msg *msg, nl_recvmsg_msg_cb_t on_reply, struct datapath *datapath)
{
    int result = -1;
    struct nl_cb *callbacks = nl_cb_alloc(NL_CB_DEFAULT);
    nl_cb_err(callbacks, NL_CB_CUSTOM, on_error, &result);
    nl_cb_set(callbacks, NL_CB_ACK, NL_CB_CUSTOM, on_end, &result);
    nl_cb_set(callbacks, NL_CB_FINISH, NL_CB_CUSTOM, on_end, &result);
    if (on_reply)
        nl_cb_set(callbacks, NL_CB_VALID, NL_CB_CUSTOM, on_reply, datapath);
    int status = nl_send_auto(sock, msg);
    while (result < 0 && status >= 0)
        status = nl_recvmsgs(sock, callbacks);
    if (result < 0)
        die("Netlink", nl_geterror(status));
    nl_cb_put(callbacks);
    nlmsg_free(msg);
    return result;
}

static struct nlattr **parse(struct nl_msg *msg)
{
    static struct nlattr *attrs[MAX_ATTR + 1];
    int status = genlmsg_parse(nlmsg_hdr(msg), sizeof(struct ovs_header), attrs, MAX_ATTR, NULL);
    if (status < 0)
        die("reply", nl_geterror(status));
    return attrs;
}

static void print_ids(const struct nlattr *attr)
{
    printf("[");
    for (int i = 0; attr && i < nla_len(attr) / 4; i++)
        printf("%s%u", i ? ", " : "", ((const uint32_t *)nla_data(attr))[i]);
    printf("]");
}

static int note_datapath(struct nl_msg *msg, void *arg)
{
    struct datapath *datapath = arg;
    const struct ovs_header *header = genlmsg_user_hdr(genlmsg_hdr(nlmsg_hdr(msg)));
    datapath->ifindex = header->dp_ifindex;
    datapath->features = nla_get_u32(parse(msg)[OVS_DP_ATTR_USER_FEATURES]);
    return NL_OK;
}

static int print_datapath(struct nl_msg *msg, void *arg)
{
    struct datapath *datapath = arg;
    struct ovs_dp_stats stats = {0};
    note_datapath(msg, datapath);
    struct nlattr **attrs = parse(msg);
    nla_memcpy(&stats, attrs[OVS_DP_ATTR_STATS], sizeof stats);
    printf("{\"features\": %u, \"per_cpu\": %s, \"hit\": %llu, \"missed\": %llu, \"lost\": %llu, "
           "\"flows\": %llu, \"cpu_ids\": ",
           datapath->features, datapath->features & DP_F_PER_CPU ? "true" : "false", stats.n_hit,
           stats.n_missed, stats.n_lost, stats.n_flows);
    print_ids(attrs[DP_ATTR_PER_CPU_PIDS]);
    return NL_OK;
}

static int print_port(struct nl_msg *msg, void *arg)
{
    struct datapath *datapath = arg;
    struct nlattr **attrs = parse(msg);
    printf("%s\"", datapath->ports_seen++ ? ", " : "");
    for (const unsigned char *c = nla_data(attrs[OVS_VPORT_ATTR_NAME]); *c; c++)
        printf(*c < ' ' || *c > '~' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    printf("\": ");
    print_ids(attrs[OVS_VPORT_ATTR_UPCALL_PID]);
    return NL_OK;
}

static struct datapath look_up(const char *name, nl_recvmsg_msg_cb_t on_reply)
{
    struct datapath datapath = {0};
    int error = transact(datapath_request(OVS_DP_CMD_GET, name), on_reply, &datapath);
    if (error)
        die(name, strerror(error));
    return datapath;
}

static void show(const char *name)
{
    struct datapath datapath = look_up(name, print_datapath);
    printf(", \"port_ids\": {");
    struct nl_msg *dump = request(OVS_VPORT_FAMILY, OVS_VPORT_VERSION, OVS_VPORT_CMD_GET,
                                  NLM_F_DUMP, datapath.ifindex);
    int error = transact(dump, print_port, &datapath);
    if (error)
        die("ports", strerror(error));
    printf("}}\n");
}

/* The ids are 0x01010101, which is no socket's. */
static int send_ids(int command, const char *name, uint32_t features, int bytes)
{
    static char ids[MAX_ARRAY_BYTES];
    memset(ids, 1, bytes);
    struct nl_msg *msg = datapath_request(command, name);
    nla_put_u32(msg, OVS_DP_ATTR_UPCALL_PID, 0);
    nla_put_u32(msg, OVS_DP_ATTR_USER_FEATURES, features | DP_F_PER_CPU);
    nla_put(msg, DP_ATTR_PER_CPU_PIDS, bytes, ids);
    return transact(msg, NULL, NULL);
}

static int number(const char *text)
{
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < 0 || value > MAX_ARRAY_BYTES)
        die(text, "not a number from 0 to 65000");
    return (int)value;
}

int main(int argc, char **argv)
{
    sock = nl_socket_alloc();
    if (!sock || genl_connect(sock) < 0)
        die("Netlink", "cannot connect");
    nl_socket_enable_msg_peek(sock);
    nl_socket_set_buffer_size(sock, 1 << 20, 1 << 20);

    if (argc == 3 && !strcmp(argv[1], "show")) {
        show(argv[2]);
    } else if (argc == 4 && !strcmp(argv[1], "set-ids")) {
        int bytes = number(argv[3]);
        uint32_t features = look_up(argv[2], note_datapath).features;
        printf("{\"errno\": %d}\n", send_ids(OVS_DP_CMD_SET, argv[2], features, bytes));
    } else if (argc == 4 && !strcmp(argv[1], "recreate")) {
        int error = 0, count = number(argv[3]);
        uint32_t features = look_up(argv[2], note_datapath).features;
        while (count--)
            error = send_ids(OVS_DP_CMD_NEW, argv[2], features, 32);
        printf("{\"errno\": %d}\n", error);
    } else {
        die("usage", "show NAME | set-ids NAME BYTES | recreate NAME COUNT");
    }
    nl_socket_free(sock);
    return 0;
}
