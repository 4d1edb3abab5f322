/* The device's side of a split or packed ring. Nothing in the ring is trusted. */
#ifndef VIRTFIX_VIRTQUEUE_H
#define VIRTFIX_VIRTQUEUE_H

#include "chain.h"

struct virtqueue {
	const struct guest_memory *memory;
	void *desc, *driver, *device;
	unsigned size;
	bool packed, indirect, event_idx;
	uint16_t next_avail, next_used; /* split: indexes; packed: positions */
};

/* A buffer on its way back to the driver. */
struct used_buffer {
	uint16_t id, slots;
	uint32_t written;
};

/* Returns NULL, or why the ring cannot be touched. */
const char *virtqueue_check(const struct virtqueue *vq);

bool virtqueue_has_buffer(const struct virtqueue *vq);

/* Copies out the next buffer and leaves it in the ring. Returns NULL, or what is wrong with it. */
const char *virtqueue_peek(const struct virtqueue *vq, struct chain *chain);
void virtqueue_consume(struct virtqueue *vq, const struct chain *chain);

/* Returns whether the driver wants an interrupt for it. */
bool virtqueue_push(struct virtqueue *vq, struct used_buffer buffer);

/* After asking for kicks, look at the ring once more before sleeping. */
void virtqueue_want_kicks(struct virtqueue *vq, bool want);

#endif
