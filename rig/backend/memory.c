#include "memory.h"

#include <string.h>
#include <sys/param.h>

uint8_t *memory_map(const struct guest_memory *memory, uint64_t addr, size_t *bytes)
{
	for (unsigned i = 0; i < memory->count; i++) {
		const struct region *region = &memory->regions[i];
		uint64_t offset = addr - region->addr;

		if (offset < region->size) {
			*bytes = MIN(*bytes, region->size - offset);
			return region->host + offset;
		}
	}
	return NULL;
}

bool memory_read(const struct guest_memory *memory, uint64_t addr, void *to, size_t bytes)
{
	for (size_t done = 0, piece; done < bytes; done += piece) {
		const uint8_t *from;

		piece = bytes - done;
		from = memory_map(memory, addr + done, &piece);
		if (!from)
			return false;
		memcpy((uint8_t *)to + done, from, piece);
	}
	return true;
}

static const struct region *region_of(const struct guest_memory *memory, const void *host,
				      size_t bytes)
{
	for (unsigned i = 0; i < memory->count; i++) {
		const struct region *region = &memory->regions[i];
		uintptr_t offset = (uintptr_t)host - (uintptr_t)region->host;

		if (offset < region->size && bytes <= region->size - offset)
			return region;
	}
	return NULL;
}

bool memory_holds(const struct guest_memory *memory, const void *host, size_t bytes)
{
	return region_of(memory, host, bytes);
}

void memory_dirty(const struct guest_memory *memory, const void *host, size_t bytes)
{
	const struct region *region;
	uint64_t addr, last;

	if (!memory->log || !bytes || !(region = region_of(memory, host, bytes)))
		return;
	addr = region->addr + (uint64_t)((const uint8_t *)host - region->host);
	last = (addr + bytes - 1) / VU_LOG_PAGE;
	for (uint64_t page = addr / VU_LOG_PAGE; page <= last && page / 8 < memory->log_bytes; page++)
		__atomic_fetch_or(&memory->log[page / 8], 1 << page % 8, __ATOMIC_RELEASE);
}
