/* Memory that a PCI device can reach: huge pages, at their physical addresses. */
#ifndef VIRTFIX_DMA_H
#define VIRTFIX_DMA_H

#include "ring.h"

/* The memory is physically contiguous only within a block. */
#define DMA_BLOCK_BYTES ((size_t)2 << 20)

struct dma {
	char *host;
	uint64_t *block_addr;
};

/* Cleared memory that lasts until the program ends. Exits on failure. */
struct dma dma_alloc(size_t bytes);

static inline struct ring_memory dma_at(const struct dma *dma, size_t offset)
{
	return (struct ring_memory){dma->host + offset, dma->block_addr[offset / DMA_BLOCK_BYTES] +
								offset % DMA_BLOCK_BYTES};
}

#endif
