/*
 * Counts trace events in the threads of one process while a command runs.
 *
 *   probe-count PID OUTPUT ID[:FILTER]... -- COMMAND...
 *
 * Each ID is a kprobe event's id in tracefs. Its last field must be a 32-bit integer, the value.
 * OUTPUT gets a line for each event, thread and tenth of a second with any hits:
 *
 *   EVENT IS_MAIN_THREAD TICK HITS HITS_WITH_VALUE_0 SUM_OF_POSITIVE_VALUES
 *
 * EVENT is the position in the argument list. Rather than count too little, this fails if the
 * kernel drops a sample or the process starts a thread that lasts.
 */
#include <err.h>
#include <errno.h>
#include <glob.h>
#include <inttypes.h>
#include <linux/perf_event.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
	MAX_EVENTS = 8,
	MAX_THREADS = 512,
	MAIN_RING_BYTES = 16 << 20,
	OTHER_RING_BYTES = 1 << 20,
	TICK_NS = 100000000,
	DRAIN_EVERY_US = 200000,
	MAX_RAW_BYTES = 64,
};

struct event {
	unsigned id;
	const char *filter;
};

struct bucket {
	uint64_t tick, hits, zeros, sum;
};

struct thread {
	pid_t id;
	int is_main;
	struct perf_event_mmap_page *ring;
	struct bucket buckets[MAX_EVENTS];
};

struct sample {
	struct perf_event_header header;
	uint64_t time_ns;
	uint32_t raw_bytes;
	unsigned char raw[MAX_RAW_BYTES];
};

static struct event events[MAX_EVENTS];
static struct thread threads[MAX_THREADS];
static int n_events, n_threads;
static FILE *output;

/* Calls `visit` with the id of each thread of the process. */
static void each_thread(pid_t process, void (*visit)(pid_t process, pid_t thread))
{
	char pattern[64];
	glob_t found;

	snprintf(pattern, sizeof(pattern), "/proc/%d/task/*", process);
	if (glob(pattern, 0, NULL, &found))
		errx(1, "process %d is not running", process);
	for (size_t i = 0; i < found.gl_pathc; i++)
		visit(process, atoi(strrchr(found.gl_pathv[i], '/') + 1));
	globfree(&found);
}

static void attach(pid_t process, pid_t id)
{
	if (n_threads == MAX_THREADS)
		errx(1, "process %d has over %d threads", process, MAX_THREADS);

	struct thread *thread = &threads[n_threads++];
	int first = -1;

	thread->id = id;
	thread->is_main = id == process;
	for (int i = 0; i < n_events; i++) {
		struct perf_event_attr attr = {
			.type = PERF_TYPE_TRACEPOINT,
			.size = sizeof(attr),
			.config = events[i].id,
			.sample_period = 1,
			.sample_type = PERF_SAMPLE_TIME | PERF_SAMPLE_RAW,
			.disabled = 1,
		};
		int fd = syscall(SYS_perf_event_open, &attr, id, -1, -1, PERF_FLAG_FD_CLOEXEC);

		if (fd < 0 && errno == ESRCH) {
			n_threads--;
			return;
		}
		if (fd < 0)
			err(1, "cannot open event %u for thread %d", events[i].id, id);
		if (first < 0) {
			size_t bytes = thread->is_main ? MAIN_RING_BYTES : OTHER_RING_BYTES;

			first = fd;
			thread->ring = mmap(NULL, getpagesize() + bytes, PROT_READ | PROT_WRITE,
					    MAP_SHARED, fd, 0);
			if (thread->ring == MAP_FAILED)
				err(1, "cannot map a ring");
		} else if (ioctl(fd, PERF_EVENT_IOC_SET_OUTPUT, first)) {
			err(1, "cannot share a ring");
		}
		if (events[i].filter && ioctl(fd, PERF_EVENT_IOC_SET_FILTER, events[i].filter))
			err(1, "the kernel refuses the filter %s", events[i].filter);
		if (ioctl(fd, PERF_EVENT_IOC_ENABLE, 0))
			err(1, "cannot enable event %u", events[i].id);
	}
}

static void expect_attached(pid_t process, pid_t id)
{
	for (int i = 0; i < n_threads; i++)
		if (threads[i].id == id)
			return;
	/* glibc writes an asynchronous log from a thread that ends when it has idled for a second. */
	sleep(3);
	if (!tgkill(process, id, 0))
		errx(1, "process %d started thread %d, which was not counted", process, id);
}

static void flush(struct thread *thread, int event)
{
	struct bucket *bucket = &thread->buckets[event];

	if (bucket->hits)
		fprintf(output, "%d %d %" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 "\n", event,
			thread->is_main, bucket->tick, bucket->hits, bucket->zeros, bucket->sum);
	*bucket = (struct bucket){ 0 };
}

static void count(struct thread *thread, const struct sample *sample)
{
	uint16_t id;
	int32_t value;

	memcpy(&id, sample->raw, sizeof(id));
	/* The fields end on a multiple of 8 plus 4, so the kernel adds no padding after them. */
	memcpy(&value, sample->raw + sample->raw_bytes - sizeof(value), sizeof(value));
	for (int i = 0; i < n_events; i++) {
		struct bucket *bucket = &thread->buckets[i];

		if (events[i].id != id)
			continue;
		if (bucket->tick != sample->time_ns / TICK_NS)
			flush(thread, i);
		bucket->tick = sample->time_ns / TICK_NS;
		bucket->hits++;
		bucket->zeros += value == 0;
		bucket->sum += value > 0 ? value : 0;
	}
}

static void copy_out(const struct perf_event_mmap_page *ring, void *to, size_t bytes)
{
	const char *data = (const char *)ring + ring->data_offset;
	size_t start = ring->data_tail % ring->data_size;
	size_t before_wrap = bytes < ring->data_size - start ? bytes : ring->data_size - start;

	memcpy(to, data + start, before_wrap);
	memcpy((char *)to + before_wrap, data, bytes - before_wrap);
}

static void drain(struct thread *thread)
{
	struct perf_event_mmap_page *ring = thread->ring;
	uint64_t head = __atomic_load_n(&ring->data_head, __ATOMIC_ACQUIRE);

	/* The kernel reports a loss only with the next sample, and there may be none. */
	if (head - ring->data_tail > ring->data_size - sizeof(struct sample))
		errx(1, "the ring of thread %d filled up", thread->id);
	while (ring->data_tail != head) {
		struct sample sample;

		copy_out(ring, &sample.header, sizeof(sample.header));
		if (sample.header.type != PERF_RECORD_SAMPLE || sample.header.size > sizeof(sample))
			errx(1, "the kernel dropped samples (record type %u)", sample.header.type);
		copy_out(ring, &sample, sample.header.size);
		count(thread, &sample);
		__atomic_store_n(&ring->data_tail, ring->data_tail + sample.header.size,
				 __ATOMIC_RELEASE);
	}
}

int main(int argc, char **argv)
{
	int next = 3, status;
	pid_t child, ended;

	for (; next < argc && strcmp(argv[next], "--") && n_events < MAX_EVENTS; next++) {
		const char *colon = strchr(argv[next], ':');

		events[n_events++] = (struct event){ atoi(argv[next]), colon ? colon + 1 : NULL };
	}
	if (!n_events || next + 1 >= argc || strcmp(argv[next], "--"))
		errx(2, "usage: probe-count PID OUTPUT ID[:FILTER]... -- COMMAND...");
	output = fopen(argv[2], "we");
	if (!output)
		err(1, "cannot write %s", argv[2]);

	each_thread(atoi(argv[1]), attach);
	if (posix_spawnp(&child, argv[next + 1], NULL, NULL, &argv[next + 1], environ))
		errx(1, "cannot run %s", argv[next + 1]);
	do {
		usleep(DRAIN_EVERY_US);
		ended = waitpid(child, &status, WNOHANG);
		for (int i = 0; i < n_threads; i++)
			drain(&threads[i]);
	} while (!ended);
	each_thread(atoi(argv[1]), expect_attached);

	for (int i = 0; i < n_threads; i++)
		for (int event = 0; event < n_events; event++)
			flush(&threads[i], event);
	if (fclose(output))
		err(1, "cannot write %s", argv[2]);
	return ended == child && WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}
