/* Guest memory: translation of untrusted addresses, and the dirty log for migration. */
#ifndef VIRTFIX_MEMORY_H
#define VIRTFIX_MEMORY_H

#include <stdbool.h>

#include "vhost_user.h"

struct guest_memory {
	struct region {
		uint64_t addr, size;
		uint8_t *host;
	} regions[VU_MAX_REGIONS];
	unsigned count;
	uint8_t *log; /* a bit per page; NULL unless a migration is under way */
	uint64_t log_bytes;
};

/* Where `addr` is, or NULL. Lowers *bytes to what is contiguous from there. */
uint8_t *memory_map(const struct guest_memory *memory, uint64_t addr, size_t *bytes);

bool memory_read(const struct guest_memory *memory, uint64_t addr, void *to, size_t bytes);

/* Whether a range of our address space lies within one region. */
bool memory_holds(const struct guest_memory *memory, const void *host, size_t bytes);

/* Call it after writing such a range. */
void memory_dirty(const struct guest_memory *memory, const void *host, size_t bytes);

#endif
