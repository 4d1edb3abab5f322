/*
 * virtfix-scsi-bench: 1 MiB reads through a back end, beside memcpy of the same shape.
 *
 * Both sides walk a source as large as the disk and fill the same DEPTH buffers, in
 * alternating rounds. It overwrites target 0. The result is JSON on standard output.
 */
#include <endian.h>
#include <err.h>
#include <jansson.h>
#include <linux/virtio_scsi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "initiator.h"

#define MIB (1u << 20)
#define PAGE 4096u
#define PAGES (MIB / PAGE)
#define DEPTH 8
#define TIMEOUT_MS 60000

/* Each slot has a page for its headers, two for its table, and then room for scattered data. */
#define RESPONSE_AT 512
#define TABLE_AT PAGE
#define DATA_AT (3 * PAGE)
#define SLOT_BYTES (DATA_AT + 2 * MIB)

enum opcode { READ_16 = 0x88, WRITE_16 = 0x8a };

struct bench {
	struct initiator *initiator;
	uint8_t *memory;
	uint64_t *source; /* what the disk holds */
	unsigned disk_mib;
	unsigned piece; /* bytes in each data element: MIB or PAGE */
};

static void check(int result, const char *what)
{
	if (result < 0)
		errx(4, "Cannot %s: %s.", what, strerror(-result));
}

static double now_s(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static uint64_t slot_addr(const struct bench *b, unsigned mib)
{
	return initiator_data_start(b->initiator) + mib % DEPTH * SLOT_BYTES;
}

/* Pieces have a gap between them, so that none is next to another. */
static uint64_t data_addr(const struct bench *b, unsigned mib, unsigned offset)
{
	return slot_addr(b, mib) + DATA_AT + 2 * offset;
}

static const uint8_t *source_of(const struct bench *b, unsigned mib)
{
	return (const uint8_t *)b->source + (size_t)(mib % b->disk_mib) * MIB;
}

static void submit(struct bench *b, enum opcode opcode, unsigned mib)
{
	uint64_t slot = slot_addr(b, mib), lba = htobe64((uint64_t)(mib % b->disk_mib) * (MIB / 512));
	struct virtio_scsi_cmd_req request = {.lun = {1, 0, 0x40}, .tag = mib, .cdb = {opcode}};
	struct ring_element response = {slot + RESPONSE_AT, sizeof(struct virtio_scsi_cmd_resp), true};
	struct ring_element elements[PAGES + 2] = {{slot, sizeof(request), false}};
	uint32_t blocks = htobe32(MIB / 512);
	unsigned count = 1;

	memcpy(request.cdb + 2, &lba, sizeof(lba));
	memcpy(request.cdb + 10, &blocks, sizeof(blocks));
	memcpy(b->memory + slot, &request, sizeof(request));
	memset(b->memory + response.addr, 0xff, response.len);
	if (opcode == READ_16)
		elements[count++] = response;
	for (unsigned at = 0; at < MIB; at += b->piece) {
		elements[count++] = (struct ring_element){data_addr(b, mib, at), b->piece, opcode == READ_16};
		if (opcode == WRITE_16)
			memcpy(b->memory + data_addr(b, mib, at), source_of(b, mib) + at, b->piece);
	}
	if (opcode == WRITE_16)
		elements[count++] = response;
	check(initiator_submit(b->initiator, FIRST_REQUEST_RING, elements, count, slot + TABLE_AT, 0, mib),
	      "submit a command");
}

/* Compares the first `bytes` of every `stride`. */
static void compare(const struct bench *b, unsigned mib, unsigned bytes, unsigned stride)
{
	for (unsigned at = 0; at < MIB; at += stride)
		if (memcmp(b->memory + data_addr(b, mib, at), source_of(b, mib) + at, bytes))
			errx(1, "MiB %u was read back wrong.", mib % b->disk_mib);
}

static double run_commands(struct bench *b, enum opcode opcode, unsigned mibs, bool compare_all)
{
	double start = now_s();

	for (unsigned sent = 0, done = 0; done < mibs; done++) {
		const struct virtio_scsi_cmd_resp *response;
		uint32_t written;
		uintptr_t tag;

		while (sent < mibs && sent - done < DEPTH)
			submit(b, opcode, sent++);
		check(initiator_wait(b->initiator, FIRST_REQUEST_RING, TIMEOUT_MS, &tag, &written),
		      "complete a command");
		response = (const void *)(b->memory + slot_addr(b, done) + RESPONSE_AT);
		if (tag != done || response->response || response->status || response->resid)
			errx(1, "The command for MiB %u failed.", done % b->disk_mib);
		if (compare_all)
			compare(b, done, b->piece, b->piece);
		else
			compare(b, done, sizeof(uint64_t), MIB);
	}
	return mibs * (double)MIB / (now_s() - start);
}

static double run_memcpy(const struct bench *b, unsigned mibs)
{
	double start = now_s();

	for (unsigned mib = 0; mib < mibs; mib++)
		memcpy(b->memory + data_addr(b, mib, 0), source_of(b, mib), MIB);
	return mibs * (double)MIB / (now_s() - start);
}

static void make_source(struct bench *b)
{
	size_t bytes = (size_t)b->disk_mib * MIB;

	b->source = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (b->source == MAP_FAILED)
		err(4, "Cannot map %u MiB", b->disk_mib);
	madvise(b->source, bytes, MADV_HUGEPAGE); /* as the back end does */
	for (size_t i = 0; i < bytes / sizeof(*b->source); i++)
		b->source[i] = (i + 1) * 0x9e3779b97f4a7c15;
}

int main(int argc, char **argv)
{
	struct initiator_config config = {
		.features = BIT(RING_F_INDIRECT_DESC) | BIT(RING_F_EVENT_IDX) | BIT(RING_F_MAX_BUF_ELEMENTS),
		.memory_bytes = DEPTH * SLOT_BYTES + MIB,
		.rings = FIRST_REQUEST_RING + 1,
		.ring_size = 128,
		.max_buf_elements = PAGES + 2,
	};
	json_t *copies = json_array(), *whole = json_array(), *paged = json_array(), *result;
	unsigned rounds, round_mib;
	struct bench b = {0};

	if (argc != 5 || sscanf(argv[2], "%u", &b.disk_mib) != 1 || sscanf(argv[3], "%u", &rounds) != 1 ||
	    sscanf(argv[4], "%u", &round_mib) != 1 || !b.disk_mib || !round_mib)
		errx(2, "usage: virtfix-scsi-bench SOCKET DISK_MIB ROUNDS ROUND_MIB");
	if (!(b.initiator = initiator_new(&config)))
		err(4, "Cannot set up the initiator");
	b.memory = initiator_memory(b.initiator);
	make_source(&b);
	check(initiator_connect(b.initiator, argv[1]), "connect");
	check(initiator_start(b.initiator, FIRST_REQUEST_RING), "start the ring");

	/* Written first: untouched RAM is one shared page of zeros, which would read too fast. */
	b.piece = PAGE;
	run_commands(&b, WRITE_16, b.disk_mib, false);
	run_commands(&b, READ_16, b.disk_mib, true);
	b.piece = MIB;
	run_commands(&b, READ_16, b.disk_mib, true);
	while (rounds--) {
		json_array_append_new(copies, json_real(run_memcpy(&b, round_mib)));
		b.piece = MIB;
		json_array_append_new(whole, json_real(run_commands(&b, READ_16, round_mib, false)));
		b.piece = PAGE;
		json_array_append_new(paged, json_real(run_commands(&b, READ_16, round_mib, false)));
	}
	result = json_pack("{so so so}", "memcpy", copies, "contiguous", whole, "fragmented", paged);
	json_dumpf(result, stdout, 0);
	putchar('\n');
	json_decref(result);
	initiator_free(b.initiator);
	return 0;
}
