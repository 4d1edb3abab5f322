/*
 * The driver's side of a split or packed virtqueue.
 *
 * It knows no transport: the caller supplies memory that the device can reach,
 * tells the device ring_areas(), and delivers notifications. It does not limit a
 * buffer's length either, so that a caller can show what a device does with an
 * overlong one. One thread uses a ring at a time.
 */
#ifndef VIRTFIX_RING_H
#define VIRTFIX_RING_H

#include <stddef.h>

#include "ring_layout.h"

/* Contiguous memory, 16-byte aligned, as we address it and as the device does. */
struct ring_memory {
	void *host;
	uint64_t addr;
};

struct ring_config {
	unsigned size; /* 1 to RING_MAX_SIZE; a power of two unless packed */
	bool packed;
	bool event_idx;
};

struct ring_areas {
	struct ring_memory desc;
	struct ring_memory driver; /* split: the available ring */
	struct ring_memory device; /* split: the used ring */
};

struct ring_element {
	uint64_t addr;
	uint32_t len;
	bool device_writes;
};

/* An indirect table: ring_table_bytes() of memory that stays put until the buffer is used. */
struct ring_table {
	struct ring_memory memory;
	unsigned direct; /* leading elements that stay in the ring (a mixed chain; split only) */
};

struct ring;

size_t ring_bytes(const struct ring_config *config);

static inline size_t ring_table_bytes(unsigned elements)
{
	return elements * sizeof(struct split_desc);
}

/* Clears ring_bytes() of `memory`. Returns NULL with errno set on failure. */
struct ring *ring_new(const struct ring_config *config, struct ring_memory memory);
void ring_free(struct ring *ring);

struct ring_areas ring_areas(const struct ring *ring);
unsigned ring_free_slots(const struct ring *ring);

/*
 * Makes one buffer available, through `table` unless that is NULL. Returns 0,
 * -ENOSPC if it will fit once other buffers are used, -E2BIG if it never will,
 * or -EINVAL.
 */
int ring_add(struct ring *ring, const struct ring_element *elements, unsigned count,
	     const struct ring_table *table, void *token);

/* Whether the device wants to be notified of the buffers added since the last call. */
bool ring_needs_kick(struct ring *ring);

/*
 * Takes back one used buffer. Returns 1, 0 if there is none, or -EPROTO if the
 * device named a buffer that it does not hold.
 */
int ring_get_used(struct ring *ring, void **token, uint32_t *written);

/*
 * Asks for an interrupt at the next used buffer; call it before each wait.
 * Returns false if one is there already, in which case do not wait.
 */
bool ring_arm_interrupt(struct ring *ring);
void ring_suppress_interrupts(struct ring *ring);

#endif
