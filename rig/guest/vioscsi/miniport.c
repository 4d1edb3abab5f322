#include "miniport.h"

#include <endian.h>
#include <err.h>
#include <errno.h>
#include <linux/virtio_scsi.h>
#include <stdlib.h>
#include <string.h>

#include "dma.h"
#include "upstream_models.h"
#include "vioscsi_response.h"

#define MAX_COMMANDS 128
#define READ_16 0x88
#define WRITE_16 0x8a

static const struct policy policies[] = {
	{"mm195", ModelLimitsMm195, ModelListAppend, MODEL_INITIAL_RESPONSE, false},
	{"mm237", ModelLimitsMm237, ModelListAppend, MODEL_INITIAL_RESPONSE, false},
	{"mm322", ModelLimitsMm322, ModelListAppend, MODEL_INITIAL_RESPONSE, false},
	{"patched", VioScsiComputeLimits, VioScsiListAppend, VIOSCSI_RESPONSE_UNWRITTEN, false},
	{"patched-long", VioScsiComputeLimits, VioScsiListAppend, VIOSCSI_RESPONSE_UNWRITTEN, true},
};

/* As an SRB extension, it lies in memory that the device can reach. */
struct command {
	_Alignas(16) struct split_desc table[VIOSCSI_MAX_DESCRIPTORS];
	struct virtio_scsi_cmd_req request;
	struct virtio_scsi_cmd_resp response;
	void *token;
	bool short_list;
};

_Static_assert(MAX_COMMANDS * sizeof(struct command) <= DMA_BLOCK_BYTES, "commands share a block");

struct miniport {
	const struct transport *transport;
	struct ring_memory memory;
	struct command *idle[MAX_COMMANDS]; /* those from `busy` on */
	unsigned busy;
};

struct chain {
	struct ring_element elements[VIOSCSI_MAX_DESCRIPTORS];
	unsigned count;
};

struct driver driver_new(const char *policy, const VIOSCSI_DEVICE *device, VIOSCSI_SETTINGS settings)
{
	for (size_t i = 0; i < sizeof(policies) / sizeof(*policies); i++) {
		struct driver driver = {.policy = &policies[i]};

		if (strcmp(policy, driver.policy->name))
			continue;
		settings.long_chains = driver.policy->long_chains;
		if (!driver.policy->limits(device, &settings, &driver.limits))
			errx(1, "the device is too small for any transfer: ring %u, seg_max %u",
			     device->queue_size, device->seg_max);
		return driver;
	}
	errx(2, "unknown policy '%s': use mm195, mm237, mm322, patched or patched-long", policy);
}

struct miniport *miniport_new(const struct transport *transport)
{
	struct miniport *port = calloc(1, sizeof(*port));
	struct dma dma = dma_alloc(DMA_BLOCK_BYTES);

	if (!port)
		err(1, "calloc");
	port->transport = transport;
	port->memory = dma_at(&dma, 0);
	for (unsigned i = 0; i < MAX_COMMANDS; i++)
		port->idle[i] = (struct command *)dma.host + i;
	return port;
}

/* What Storport makes of a depth of 0 is not known. Here it counts as 1. */
bool miniport_has_room(const struct miniport *port, const struct driver *driver)
{
	return !port->busy || (port->busy < driver->limits.queue_depth && port->busy < MAX_COMMANDS);
}

static uint64_t address_of(const struct miniport *port, const void *host)
{
	return port->memory.addr + (uint64_t)((const char *)host - (const char *)port->memory.host);
}

static void prepare(struct command *command, const struct policy *policy, const struct piece *piece)
{
	uint64_t lba = htobe64(piece->offset / SECTOR_BYTES);
	uint32_t sectors = htobe32(piece->bytes / SECTOR_BYTES);

	command->token = piece->token;
	command->request = (struct virtio_scsi_cmd_req){.lun = {1}, .tag = (uintptr_t)command};
	command->response = (struct virtio_scsi_cmd_resp){.response = policy->initial_response};
	if (piece->bytes) {
		command->request.cdb[0] = piece->write ? WRITE_16 : READ_16;
		memcpy(command->request.cdb + 2, &lba, sizeof(lba));
		memcpy(command->request.cdb + 10, &sectors, sizeof(sectors));
	}
}

static bool add_data(struct chain *chain, const struct driver *driver, const struct piece *piece)
{
	VIOSCSI_LIST list;

	VioScsiListStart(&list, &driver->limits);
	for (unsigned i = 0; i < piece->range_count; i++) {
		if (!driver->policy->append(&list, piece->ranges[i].addr, piece->ranges[i].len))
			return false;
		if (list.count)
			chain->elements[chain->count + list.count - 1] =
				(struct ring_element){list.address, list.length, !piece->write};
	}
	chain->count += list.count;
	return true;
}

/* Returns whether the chain holds less data than the command names. */
static bool inspect(struct tally *tally, const VIOSCSI_DEVICE *device, const struct chain *chain,
		    uint32_t bytes)
{
	uint64_t wanted = sizeof(struct virtio_scsi_cmd_req) + sizeof(struct virtio_scsi_cmd_resp) + bytes;
	uint64_t carried = 0, hint = (uint64_t)device->max_sectors * SECTOR_BYTES;

	for (unsigned i = 0; i < chain->count; i++)
		carried += chain->elements[i].len;
	tally->commands++;
	tally->bytes += bytes;
	tally->descriptors += chain->count;
	if (device->max_buf_elements)
		tally->chain_violations += chain->count > device->max_buf_elements;
	else
		tally->chain_violations +=
			chain->count > device->queue_size || chain->count - 2 > device->seg_max;
	tally->max_sectors_violations += hint >= VIOSCSI_PAGE_BYTES && bytes > hint;
	tally->short_lists += carried < wanted;
	if (chain->count > tally->longest_chain)
		tally->longest_chain = chain->count;
	return carried < wanted;
}

enum submission miniport_submit(struct miniport *port, struct driver *driver,
				const struct piece *piece)
{
	const struct transport *transport = port->transport;
	struct command *command = port->idle[port->busy];
	struct ring_table table = {.memory = {command->table, address_of(port, command->table)}};
	struct chain chain;
	int error;

	prepare(command, driver->policy, piece);
	chain.count = 0;
	chain.elements[chain.count++] = (struct ring_element){address_of(port, &command->request),
							      sizeof(command->request), false};
	if (piece->write && !add_data(&chain, driver, piece))
		return REFUSED;
	chain.elements[chain.count++] = (struct ring_element){address_of(port, &command->response),
							      sizeof(command->response), true};
	if (!piece->write && !add_data(&chain, driver, piece))
		return REFUSED;

	error = ring_add(transport->ring, chain.elements, chain.count,
			 transport->device.indirect ? &table : NULL, command);
	if (error)
		return error == -ENOSPC ? BUSY : REFUSED;
	port->busy++;
	transport_kick(transport);
	command->short_list = inspect(&driver->tally, &transport->device, &chain, piece->bytes);
	return SENT;
}

void *miniport_complete(struct miniport *port, bool *good)
{
	struct command *command;
	uint32_t written;
	void *token;
	int got = ring_get_used(port->transport->ring, &token, &written);

	if (got < 0)
		errx(1, "the device returned a buffer that it did not hold");
	if (!got)
		return NULL;
	ring_suppress_interrupts(port->transport->ring);
	command = port->idle[--port->busy] = token;
	/* Like vioscsi, ignore the length written, and report a short list as a short transfer. */
	*good = command->response.response == VIRTIO_SCSI_S_OK && !command->response.status &&
		!command->response.resid && !command->short_list;
	return command->token;
}
