/*
 * vioscsi-initiator: runs the vioscsi limits module, or a model of upstream, on a real device.
 * It takes the device from the kernel, overwrites the start of its first disk, and prints JSON.
 */
#include <err.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "workload.h"

#define USAGE                                                                                  \
	"usage: vioscsi-initiator [--policy NAME] [--physical-breaks N] [--long-chains] [--dump]\n" \
	"\t[--negotiate] [--request-kib N] [--page-offset N] [--run-pages N] [--milliseconds N]\n"  \
	"\tPCI-ADDRESS"

struct options {
	const char *address, *policy;
	VIOSCSI_SETTINGS settings;
	bool negotiate;
	struct buffer_shape shape;
	unsigned milliseconds;
};

static unsigned number(const char *name, unsigned least, unsigned most)
{
	unsigned long value;
	char *end;

	errno = 0;
	value = strtoul(optarg, &end, 10);
	if (errno || end == optarg || *end || value < least || value > most)
		errx(2, "--%s takes a number from %u to %u", name, least, most);
	return (unsigned)value;
}

static struct options parse(int argc, char **argv)
{
	static const struct option known[] = {
		{"policy", required_argument, NULL, 'p'},
		{"physical-breaks", required_argument, NULL, 'b'},
		{"long-chains", no_argument, NULL, 'l'},
		{"dump", no_argument, NULL, 'd'},
		{"negotiate", no_argument, NULL, 'n'},
		{"request-kib", required_argument, NULL, 'k'},
		{"page-offset", required_argument, NULL, 'o'},
		{"run-pages", required_argument, NULL, 'r'},
		{"milliseconds", required_argument, NULL, 'm'},
		{0},
	};
	struct options options = {.policy = "patched", .shape = {2 << 20, 512, 1}, .milliseconds = 1000};
	int letter, index;

	while ((letter = getopt_long(argc, argv, "", known, &index)) != -1) {
		switch (letter) {
		case 'p':
			options.policy = optarg;
			break;
		case 'b':
			options.settings.has_physical_breaks = 1;
			options.settings.physical_breaks = number(known[index].name, 0, UINT32_MAX);
			break;
		case 'l':
			options.settings.long_chains = 1;
			break;
		case 'd':
			options.settings.dump_mode = 1;
			break;
		case 'n':
			options.negotiate = true;
			break;
		case 'k':
			options.shape.bytes = (size_t)number(known[index].name, 1, 16 << 10) << 10;
			break;
		case 'o':
			options.shape.page_offset = number(known[index].name, 0, VIOSCSI_PAGE_BYTES - 8);
			break;
		case 'r':
			options.shape.run_pages = number(known[index].name, 1, VIOSCSI_MAX_PAGES);
			break;
		case 'm':
			options.milliseconds = number(known[index].name, 0, 3600 * 1000);
			break;
		default:
			errx(2, USAGE);
		}
	}
	if (optind != argc - 1)
		errx(2, USAGE);
	if (options.shape.page_offset % 8)
		errx(2, "--page-offset takes a multiple of 8");
	options.address = argv[optind];
	return options;
}

static void field(const char *name, uint64_t value)
{
	printf("  \"%s\": %" PRIu64 ",\n", name, value);
}

int main(int argc, char **argv)
{
	struct options options = parse(argc, argv);
	struct transport transport = transport_open(options.address, options.negotiate);
	const VIOSCSI_DEVICE *device = &transport.device;
	struct driver driver = driver_new(options.policy, device, &options.settings);
	/* Dump mode's small transfers suit every device. */
	struct driver careful = driver_new("patched", device, &(VIOSCSI_SETTINGS){.dump_mode = 1});
	struct outcome checked = {0}, timed = {0};
	struct workload *work;
	double seconds;

	work = workload_new(miniport_new(&transport), &careful, &options.shape);
	workload_check(work, &driver, &checked);
	seconds = workload_time(work, &driver, options.milliseconds / 1e3, &timed);

	puts("{");
	field("features", transport.features);
	field("queue_size", device->queue_size);
	field("seg_max", device->seg_max);
	field("max_sectors", device->max_sectors);
	field("indirect", device->indirect);
	field("max_buf_elements", device->max_buf_elements);
	field("max_transfer_length", driver.limits.max_transfer_length);
	field("queue_depth", driver.limits.queue_depth);
	field("commands", driver.tally.commands);
	field("bytes", driver.tally.bytes);
	field("descriptors", driver.tally.descriptors);
	field("longest_chain", driver.tally.longest_chain);
	field("chain_violations", driver.tally.chain_violations);
	field("max_sectors_violations", driver.tally.max_sectors_violations);
	field("short_lists", driver.tally.short_lists);
	field("careful_commands", careful.tally.commands);
	field("requests", checked.requests + timed.requests);
	field("failed_ios", checked.failed + timed.failed);
	field("corrupt_ios", checked.corrupt + timed.corrupt);
	field("timed_good_bytes", (timed.requests - timed.failed - timed.corrupt) * options.shape.bytes);
	printf("  \"timed_seconds\": %.6f\n}\n", seconds);
	return 0;
}
