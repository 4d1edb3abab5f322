#include "chain.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

void chain_clear(struct chain *chain)
{
	chain->readable.count = chain->writable.count = 0;
	chain->readable.bytes = chain->writable.bytes = 0;
	chain->elements = 0;
	chain->malformed = false;
}

void chain_free(struct chain *chain)
{
	free(chain->readable.spans);
	free(chain->writable.spans);
	*chain = (struct chain){0};
}

static bool side_append(struct side *side, struct span span)
{
	if (side->count == side->capacity) {
		size_t capacity = MAX(64, 2 * side->capacity);
		struct span *spans = reallocarray(side->spans, capacity, sizeof(*spans));

		if (!spans)
			return false;
		side->spans = spans;
		side->capacity = capacity;
	}
	side->spans[side->count++] = span;
	side->bytes += span.bytes;
	return true;
}

const char *chain_append(struct chain *chain, const struct guest_memory *memory, uint64_t addr,
			 uint32_t bytes, bool writable)
{
	struct side *side = writable ? &chain->writable : &chain->readable;

	if (++chain->elements > CHAIN_MAX_ELEMENTS)
		return "a buffer has more elements than any ring or limit allows";
	if (!writable && chain->writable.count)
		chain->malformed = true;
	for (size_t done = 0, piece; done < bytes; done += piece) {
		uint8_t *host;

		piece = bytes - done;
		host = memory_map(memory, addr + done, &piece);
		chain->malformed |= !host;
		if (!side_append(side, (struct span){host, (uint32_t)piece, chain->elements}))
			return "the back end is out of memory";
	}
	chain->malformed |= chain->readable.bytes + chain->writable.bytes > UINT32_MAX;
	return NULL;
}

unsigned side_segments(const struct side *side, size_t header)
{
	uint64_t end = 0;

	for (size_t i = 0; i < side->count; i++) {
		end += side->spans[i].bytes;
		if (end > header)
			return side->spans[side->count - 1].element - side->spans[i].element + 1;
	}
	return 0;
}

void side_dirty(const struct side *side, const struct guest_memory *memory)
{
	for (size_t i = 0; memory->log && i < side->count; i++)
		memory_dirty(memory, side->spans[i].host, side->spans[i].bytes);
}

struct stream stream_open(const struct side *side)
{
	return (struct stream){.span = side->spans, .left = side->bytes};
}

struct iovec stream_take(struct stream *stream, uint64_t bytes)
{
	const struct span *span = stream->span;
	struct iovec piece = {span->host ? span->host + stream->offset : NULL,
			      MIN(bytes, span->bytes - stream->offset)};

	stream->left -= piece.iov_len;
	stream->offset += (uint32_t)piece.iov_len;
	if (stream->offset == span->bytes) {
		stream->span++;
		stream->offset = 0;
	}
	return piece;
}

static bool stream_copy(struct stream *stream, uint8_t *to, const uint8_t *from, uint64_t bytes)
{
	if (bytes > stream->left)
		return false;
	for (uint64_t done = 0; done < bytes;) {
		struct iovec piece = stream_take(stream, bytes - done);

		if (!piece.iov_base)
			return false;
		if (to)
			memcpy(to + done, piece.iov_base, piece.iov_len);
		if (from)
			memcpy(piece.iov_base, from + done, piece.iov_len);
		done += piece.iov_len;
	}
	return true;
}

bool stream_read(struct stream *stream, void *to, uint64_t bytes)
{
	return stream_copy(stream, to, NULL, bytes);
}

bool stream_write(struct stream *stream, const void *from, uint64_t bytes)
{
	return stream_copy(stream, NULL, from, bytes);
}

bool stream_skip(struct stream *stream, uint64_t bytes)
{
	return stream_copy(stream, NULL, NULL, bytes);
}
