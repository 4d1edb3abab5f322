#include "counters.h"

#include <err.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/perf_event.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MAX_COUNTERS = 16 };

static int counters[MAX_COUNTERS], used;

static unsigned int read_number(const char *path)
{
	FILE *file = fopen(path, "r");
	unsigned int number;

	if (!file || fscanf(file, "%u", &number) != 1)
		err(1, "%s", path);
	fclose(file);
	return number;
}

void counters_add(char *event)
{
	struct perf_event_attr attr = { .size = sizeof attr, .disabled = 1, .inherit = 1 };
	const char *name = strsep(&event, ":+"), *filter = NULL;
	char path[PATH_MAX];
	int counter;

	if (used == MAX_COUNTERS)
		errx(2, "at most %d events can be counted", MAX_COUNTERS);
	if (strchr(name, '/')) {
		snprintf(path, sizeof path, "/sys/kernel/tracing/events/%s/id", name);
		attr.type = PERF_TYPE_TRACEPOINT;
		attr.config = read_number(path);
		filter = event;
	} else {
		attr.type = read_number("/sys/bus/event_source/devices/kprobe/type");
		attr.kprobe_func = (uintptr_t)name;
		attr.probe_offset = event ? strtoul(event, NULL, 0) : 0;
	}
	counter = syscall(SYS_perf_event_open, &attr, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
	if (counter < 0 || (filter && ioctl(counter, PERF_EVENT_IOC_SET_FILTER, filter) < 0))
		err(1, "cannot count %s", name);
	counters[used++] = counter;
}

void counters_start(void)
{
	for (int i = 0; i < used; i++)
		if (ioctl(counters[i], PERF_EVENT_IOC_ENABLE, 0) < 0)
			err(1, "cannot start counting");
}

void counters_print(void)
{
	putchar('[');
	for (int i = 0; i < used; i++) {
		uint64_t count;

		if (read(counters[i], &count, sizeof count) != sizeof count)
			err(1, "cannot read a counter");
		printf("%s%" PRIu64, i ? ", " : "", count);
	}
	putchar(']');
}
