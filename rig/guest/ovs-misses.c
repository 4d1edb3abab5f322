/* Writes numbered UDP packets into a tap, and reports as JSON which of them came out of the
 * switch, in what order and after how long.
 *
 * Every run uses a source address of its own, so its flows are new to the datapath. Arrival
 * times are the kernel's, taken as the packet leaves, so this program's own scheduling is not
 * in them.
 */
#include <arpa/inet.h>
#include <dirent.h>
#include <err.h>
#include <fcntl.h>
#include <getopt.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/if_packet.h>
#include <linux/if_tun.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/udp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

static const char usage[] =
    "usage: ovs-misses --in TAP [OPTION...]\n"
    "  --out DEVICE      count the packets that leave through DEVICE\n"
    "  --sflow PORT      count the packets sampled to this local UDP port instead\n"
    "  --count N         packets to send (default 1); SIGTERM ends the sending early\n"
    "  --flows N         deal them out to N flows (default: each is a flow)\n"
    "  --as lacp|bfd     give them the addresses and numbers of that protocol\n"
    "  --gap-ms N        pause after each packet\n"
    "  --lockstep        wait for each packet to arrive before that pause\n"
    "  --patience-ms N   give up on packets after this long a silence (default 5000)\n"
    "                    or on SIGUSR1\n"
    "  --settle-ms N     pause first, while the switch digests the tap's carrier\n"
    "  --cpu N           send from this CPU (default: from each online CPU in turn)\n"
    "  --watch PID       report how often each thread of PID woke up meanwhile";

enum { MAX_THREADS = 4096, RECEIVE_BUFFER_BYTES = 128 << 20, PORTS = 60000, BFD_PORT = 3784 };
#define NS_PER_MS 1000000LL

struct mark {
    char magic[4];
    uint32_t run;
    uint32_t number;
} __attribute__((packed));

struct frame {
    struct ether_header ethernet;
    struct iphdr ip;
    struct udphdr udp;
    struct mark mark;
    char padding[6];
} __attribute__((packed));

struct thread {
    long id;
    char name[32];
    long long sleeps, migrations, running_ns, waiting_ns;
};

static struct {
    const char *in, *out, *as;
    int sflow, count, flows, gap_ms, lockstep, patience_ms, settle_ms, cpu, watch;
} options = {.as = "", .count = 1, .patience_ms = 5000, .cpu = -1};

static struct mark own_mark = {.magic = "vfix"};
static volatile sig_atomic_t stopped, given_up;
static int sent, delivered, duplicated, reordered;
static long long *sent_ns, *arrived_ns, last_arrival_ns;
static int *highest_of_flow;

static long long now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now); /* The clock of SO_TIMESTAMPNS. */
    return now.tv_sec * 1000 * NS_PER_MS + now.tv_nsec;
}

static void *zeroed(size_t count, size_t size)
{
    void *memory = calloc(count, size);
    if (!memory)
        err(1, "--count %d", options.count);
    return memory;
}

static int open_tap(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    if (!if_nametoindex(name))
        err(1, "%s", name);
    int tap = open("/dev/net/tun", O_RDWR);
    if (tap >= 0 && !ioctl(tap, TUNSETIFF, &request))
        return tap;
    /* Several senders can share a tap that was made with this flag. */
    request.ifr_flags |= IFF_MULTI_QUEUE;
    if (tap < 0 || ioctl(tap, TUNSETIFF, &request))
        err(1, "cannot open the tap %s", name);
    return tap;
}

static int open_device(const char *name)
{
    /* Other runs share the device, and one of them may be a flood. */
    struct sock_filter only_ours[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct frame, mark.run)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ntohl(own_mark.run), 0, 1),
        BPF_STMT(BPF_RET | BPF_K, sizeof(struct frame)),
        BPF_STMT(BPF_RET | BPF_K, 0),
    };
    struct sock_fprog filter = {sizeof only_ours / sizeof *only_ours, only_ours};
    struct sockaddr_ll address = {.sll_family = AF_PACKET,
                                  .sll_protocol = htons(ETH_P_ALL),
                                  .sll_ifindex = (int)if_nametoindex(name)};
    int sock = socket(AF_PACKET, SOCK_RAW, 0);
    if (!address.sll_ifindex || sock < 0 ||
        setsockopt(sock, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter) ||
        bind(sock, (struct sockaddr *)&address, sizeof address))
        err(1, "cannot listen on %s", name);
    return sock;
}

static int open_collector(int port)
{
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int sock = socket(AF_INET, SOCK_DGRAM, 0);
    if (sock < 0 || bind(sock, (struct sockaddr *)&address, sizeof address))
        err(1, "cannot listen on port %d", port);
    return sock;
}

/* Returns -1 if nothing is to be received. */
static int open_receiver(void)
{
    if (!options.sflow && !options.out)
        return -1;
    int sock = options.sflow ? open_collector(options.sflow) : open_device(options.out);
    int on = 1, bytes = RECEIVE_BUFFER_BYTES;
    if (setsockopt(sock, SOL_SOCKET, SO_TIMESTAMPNS, &on, sizeof on) ||
        setsockopt(sock, SOL_SOCKET, SO_RCVBUFFORCE, &bytes, sizeof bytes))
        err(1, "setsockopt");
    sent_ns = zeroed(options.count, sizeof *sent_ns);
    arrived_ns = zeroed(options.count, sizeof *arrived_ns);
    highest_of_flow = zeroed(options.flows, sizeof *highest_of_flow);
    return sock;
}

static void send_next(int tap)
{
    int flow = sent % options.flows;
    struct frame frame = {
        .ethernet = {{2, 0, 0, 0, 0, 2}, {2, 0, 0, 0, 0, 1}, htons(ETHERTYPE_IP)},
        .ip = {.version = 4,
               .ihl = 5,
               .tot_len = htons(sizeof frame - sizeof frame.ethernet),
               .ttl = 64,
               .protocol = IPPROTO_UDP,
               .saddr = htonl(10 << 24 | own_mark.run),
               .daddr = htonl(0xc0000201)},
        .udp = {.source = htons(1 + flow % PORTS),
                .dest = htons(1 + flow / PORTS),
                .len = htons(sizeof frame - offsetof(struct frame, udp))},
        .mark = own_mark,
    };
    frame.mark.number = sent;
    if (!strcmp(options.as, "bfd")) {
        frame.udp.dest = htons(BFD_PORT);
    } else if (!strcmp(options.as, "lacp")) {
        frame.ethernet = (struct ether_header){
            {1, 0x80, 0xc2, 0, 0, 2}, {2, 0, 0, 1, flow >> 8, flow}, htons(ETH_P_SLOW)};
    }

    /* Connection tracking checks it. */
    uint16_t words[sizeof frame.ip / 2];
    uint32_t sum = 0;
    memcpy(words, (char *)&frame + offsetof(struct frame, ip), sizeof words);
    for (size_t i = 0; i < sizeof words / 2; i++)
        sum += words[i];
    frame.ip.check = ~(sum % 0xffff);

    if (sent_ns)
        sent_ns[sent] = now_ns();
    if (write(tap, &frame, sizeof frame) != sizeof frame)
        err(1, "cannot write to %s", options.in);
    sent++;
}

static void note_arrival(uint32_t number, long long time_ns)
{
    if (number >= (uint32_t)sent)
        errx(1, "packet %u arrived but was never sent", number);
    if (arrived_ns[number]) {
        duplicated++;
        return;
    }
    arrived_ns[number] = time_ns;
    if (time_ns > last_arrival_ns)
        last_arrival_ns = time_ns;
    delivered++;
    int *highest = &highest_of_flow[number % options.flows];
    if ((int)number < *highest)
        reordered++;
    else
        *highest = (int)number;
}

/* A frame holds one mark, and an sFlow datagram several. */
static void receive_one(int sock)
{
    char data[2048];
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct timespec))];
    struct iovec part = {data, sizeof data};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    ssize_t size = recvmsg(sock, &message, 0);
    if (size < 0 || !CMSG_FIRSTHDR(&message))
        err(1, "recvmsg");
    struct timespec time;
    memcpy(&time, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof time);

    struct mark mark;
    const char *at = data, *end = data + size;
    while ((at = memmem(at, end - at, &own_mark, offsetof(struct mark, number))) &&
           end - at >= (ptrdiff_t)sizeof mark) {
        memcpy(&mark, at, sizeof mark);
        note_arrival(mark.number, time.tv_sec * 1000 * NS_PER_MS + time.tv_nsec);
        at += sizeof mark;
    }
}

static void receive_outstanding(int sock)
{
    struct pollfd readable = {sock, POLLIN, 0};
    while (sock >= 0 && delivered < sent && !given_up &&
           poll(&readable, 1, options.patience_ms) > 0)
        receive_one(sock);
    while (sock >= 0 && given_up && poll(&readable, 1, 0) > 0)
        receive_one(sock);
}

static bool move_to(int cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    return !sched_setaffinity(0, sizeof set, &set);
}

static void move_to_next_cpu(void)
{
    static int cpu = -1;
    do
        cpu = (cpu + 1) % CPU_SETSIZE;
    while (!move_to(cpu));
}

static FILE *open_task_file(const char *task, const char *name)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "/proc/%d/task/%s/%s", options.watch, task, name);
    return fopen(path, "r");
}

/* A thread that has gone back to sleep once more has woken up once more. */
static bool read_thread(const char *task, struct thread *thread)
{
    char line[256];
    FILE *file = open_task_file(task, "status");
    if (!file)
        return false;
    thread->id = atol(task);
    while (fgets(line, sizeof line, file)) {
        sscanf(line, "Name: %31[a-zA-Z0-9_-]", thread->name);
        sscanf(line, "voluntary_ctxt_switches: %lld", &thread->sleeps);
    }
    fclose(file);

    /* Not every kernel has these two. */
    if ((file = open_task_file(task, "sched"))) {
        while (fgets(line, sizeof line, file))
            if (sscanf(line, "se.nr_migrations : %lld", &thread->migrations) == 1)
                break;
        fclose(file);
    }
    if ((file = open_task_file(task, "schedstat"))) {
        if (fgets(line, sizeof line, file))
            sscanf(line, "%lld %lld", &thread->running_ns, &thread->waiting_ns);
        fclose(file);
    }
    return true;
}

/* A thread that logs may start a short-lived one of the C library's, which inherits its name. */
static bool is_namesake(const struct thread *threads, const struct thread *last)
{
    while (strcmp(threads->name, last->name))
        threads++;
    return threads != last;
}

static void read_threads(struct thread *threads)
{
    char path[PATH_MAX];
    int count = 0;
    snprintf(path, sizeof path, "/proc/%d/task", options.watch);
    DIR *tasks = opendir(path);
    if (!tasks)
        err(1, "%s", path);
    for (struct dirent *task; count < MAX_THREADS && (task = readdir(tasks));)
        if (task->d_name[0] != '.' && read_thread(task->d_name, &threads[count]) &&
            !is_namesake(threads, &threads[count]))
            count++;
    threads[count] = (struct thread){0};
    closedir(tasks);
}

/* For a thread that is not there, returns the entry of zeros that ends the list. */
static const struct thread *find_thread(const struct thread *threads, long id)
{
    while (threads->id && threads->id != id)
        threads++;
    return threads;
}

static void report(const struct thread *before, const struct thread *after)
{
    for (const struct thread *then = before; then->id; then++)
        if (!strncmp(then->name, "handler", 7) && !find_thread(after, then->id)->id)
            errx(1, "%s ended during the run, and took its counts with it", then->name);

    printf("{\"sent\": %d, \"delivered\": %d, \"duplicated\": %d, \"reordered\": %d, "
           "\"seconds\": %.6f, \"delays_us\": [",
           sent, delivered, duplicated, reordered,
           delivered ? (double)(last_arrival_ns - sent_ns[0]) / 1e9 : 0);
    for (int i = 0, printed = 0; delivered && i < sent; i++)
        if (arrived_ns[i])
            printf("%s%lld", printed++ ? "," : "", (arrived_ns[i] - sent_ns[i]) / 1000);
    printf("], \"threads\": [");
    for (const struct thread *now = after; now->id; now++) {
        const struct thread *then = find_thread(before, now->id);
        printf("%s{\"name\": \"%s\", \"wakeups\": %lld, \"migrations\": %lld, "
               "\"running_ms\": %.3f, \"waiting_ms\": %.3f}",
               now == after ? "" : ", ", now->name, now->sleeps - then->sleeps,
               now->migrations - then->migrations,
               (double)(now->running_ns - then->running_ns) / NS_PER_MS,
               (double)(now->waiting_ns - then->waiting_ns) / NS_PER_MS);
    }
    printf("]}\n");
}

static void parse_options(int argc, char **argv)
{
    static const struct option known[] = {
        {"in", 1, 0, 'i'},        {"out", 1, 0, 'o'},         {"lockstep", 0, 0, 'l'},
        {"sflow", 1, 0, 0},       {"count", 1, 0, 1},         {"flows", 1, 0, 2},
        {"gap-ms", 1, 0, 3},      {"patience-ms", 1, 0, 4},   {"settle-ms", 1, 0, 5},
        {"cpu", 1, 0, 6},         {"watch", 1, 0, 7},         {"as", 1, 0, 'a'},
        {0},
    };
    int *numbers[] = {&options.sflow,       &options.count,     &options.flows, &options.gap_ms,
                      &options.patience_ms, &options.settle_ms, &options.cpu,   &options.watch};
    for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        if (option == 'i') {
            options.in = optarg;
        } else if (option == 'o') {
            options.out = optarg;
        } else if (option == 'a') {
            if (strcmp(optarg, "lacp") && strcmp(optarg, "bfd"))
                errx(2, "%s", usage);
            options.as = optarg;
        } else if (option == 'l') {
            options.lockstep = true;
        } else if (option == '?') {
            errx(2, "%s", usage);
        } else {
            char *end;
            long value = strtol(optarg, &end, 10);
            if (end == optarg || *end || value < 0 || value > INT_MAX)
                errx(2, "%s is not a number from 0 to %d", optarg, INT_MAX);
            *numbers[option] = (int)value;
        }
    }
    if (!options.in || !options.count || optind < argc)
        errx(2, "%s", usage);
    if (!options.flows)
        options.flows = options.count;
}

static void stop(int signal_number)
{
    if (signal_number == SIGUSR1)
        given_up = true;
    else
        stopped = true;
}

int main(int argc, char **argv)
{
    static struct thread before[MAX_THREADS + 1], after[MAX_THREADS + 1];
    parse_options(argc, argv);
    signal(SIGTERM, stop);
    signal(SIGUSR1, stop);
    own_mark.run = (uint32_t)getpid();
    int tap = open_tap(options.in), receiver = open_receiver();
    if (options.cpu >= 0 && !move_to(options.cpu))
        err(1, "CPU %d", options.cpu);
    poll(NULL, 0, options.settle_ms);

    if (options.watch)
        read_threads(before);
    while (sent < options.count && !stopped) {
        if (options.cpu < 0)
            move_to_next_cpu();
        send_next(tap);
        if (options.lockstep)
            receive_outstanding(receiver);
        if (options.gap_ms)
            poll(NULL, 0, options.gap_ms);
    }
    receive_outstanding(receiver);
    if (options.watch)
        read_threads(after);
    report(before, after);
    return 0;
}
