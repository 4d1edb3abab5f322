/* One buffer, copied out of the ring so that the guest cannot change it under us. */
#ifndef VIRTFIX_CHAIN_H
#define VIRTFIX_CHAIN_H

#include <sys/uio.h>

#include "memory.h"

#define CHAIN_MAX_ELEMENTS 32768

/* An element is one span, or several if it crosses regions. */
struct span {
	uint8_t *host; /* NULL: outside guest memory */
	uint32_t bytes;
	uint32_t element;
};

/* The part of a chain that the device reads, or the part that it writes. */
struct side {
	struct span *spans;
	size_t count, capacity;
	uint64_t bytes;
};

struct chain {
	struct side readable, writable;
	unsigned elements; /* direct and indirect; a pointer to a table is not one */
	bool malformed;    /* a bad address, a bad order or more than 4 GiB: fail the request */
	uint16_t id, slots;
};

void chain_clear(struct chain *chain);
void chain_free(struct chain *chain);

/* Returns NULL, or why the queue cannot go on. */
const char *chain_append(struct chain *chain, const struct guest_memory *memory, uint64_t addr,
			 uint32_t bytes, bool writable);

/* How many elements hold something beyond the first `header` bytes. */
unsigned side_segments(const struct side *side, size_t header);

void side_dirty(const struct side *side, const struct guest_memory *memory);

/* A position in a side. Headers and data may be cut into elements anywhere. */
struct stream {
	const struct span *span;
	uint32_t offset;
	uint64_t left;
};

struct stream stream_open(const struct side *side);

/* The next piece, of at most `bytes`, which must not exceed `left`. */
struct iovec stream_take(struct stream *stream, uint64_t bytes);

/* These fail if too little is left, or at a span outside guest memory. */
bool stream_read(struct stream *stream, void *to, uint64_t bytes);
bool stream_write(struct stream *stream, const void *from, uint64_t bytes);
bool stream_skip(struct stream *stream, uint64_t bytes);

#endif
