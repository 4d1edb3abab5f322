/* The part that vioscsi plays: turns one piece of a request into a command, and judges the reply. */
#ifndef VIRTFIX_MINIPORT_H
#define VIRTFIX_MINIPORT_H

#include "transport.h"

#define SECTOR_BYTES 512

/* The limits module, or a model of an upstream release. */
struct policy {
	const char *name;
	int (*limits)(const VIOSCSI_DEVICE *, const VIOSCSI_SETTINGS *, VIOSCSI_LIMITS *);
	int (*append)(VIOSCSI_LIST *, unsigned long long address, unsigned length);
	uint8_t initial_response;
	bool long_chains;
};

/* Taken from each chain as it is sent, without the help of the policy. */
struct tally {
	uint64_t commands, bytes, descriptors;
	uint64_t chain_violations, max_sectors_violations, short_lists;
	unsigned longest_chain;
};

struct driver {
	const struct policy *policy;
	VIOSCSI_LIMITS limits;
	struct tally tally;
};

/* What Storport hands over: a disk range, and the physical ranges of its buffer. */
struct piece {
	void *token;
	uint64_t offset;
	uint32_t bytes;
	bool write;
	const struct ring_element *ranges;
	unsigned range_count;
};

struct miniport;

enum submission { SENT, BUSY, REFUSED };

/* These exit on failure. */
struct driver driver_new(const char *policy, const VIOSCSI_DEVICE *device, VIOSCSI_SETTINGS settings);
struct miniport *miniport_new(const struct transport *transport);

/* Whether the queue depth allows one more command. Without it, do not submit. */
bool miniport_has_room(const struct miniport *port, const struct driver *driver);
/* A piece of no bytes is sent as TEST UNIT READY. */
enum submission miniport_submit(struct miniport *port, struct driver *driver,
				const struct piece *piece);
/* The token of a completed piece, or NULL. `good` is what the driver would tell Windows. */
void *miniport_complete(struct miniport *port, bool *good);

#endif
