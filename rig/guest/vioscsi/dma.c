#include "dma.h"

#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGEMAP_FRAME_MASK ((1ull << 55) - 1)

/* Lets the kernel find huge pages as they are asked for, and take them back at exit. */
static void allow_huge_pages(void)
{
	const char *path = "/proc/sys/vm/nr_overcommit_hugepages";
	FILE *file = fopen(path, "w");

	if (!file || fputs("1024", file) < 0 || fclose(file))
		err(1, "%s", path);
}

struct dma dma_alloc(size_t bytes)
{
	size_t blocks = (bytes + DMA_BLOCK_BYTES - 1) / DMA_BLOCK_BYTES, page = (size_t)getpagesize();
	int pagemap = open("/proc/self/pagemap", O_RDONLY);
	struct dma dma = {.block_addr = calloc(blocks, sizeof(uint64_t))};

	if (pagemap < 0 || !dma.block_addr)
		err(1, "cannot look up physical addresses");
	allow_huge_pages();
	dma.host = mmap(NULL, blocks * DMA_BLOCK_BYTES, PROT_READ | PROT_WRITE,
			MAP_SHARED | MAP_ANONYMOUS | MAP_HUGETLB | MAP_POPULATE, -1, 0);
	if (dma.host == MAP_FAILED)
		err(1, "cannot get %zu huge pages; give the guest more memory", blocks);

	for (size_t i = 0; i < blocks; i++) {
		uintptr_t virtual = (uintptr_t)dma.host + i * DMA_BLOCK_BYTES;
		uint64_t entry;

		if (pread(pagemap, &entry, sizeof(entry), (off_t)(virtual / page * sizeof(entry))) < 0)
			err(1, "/proc/self/pagemap");
		dma.block_addr[i] = (entry & PAGEMAP_FRAME_MASK) * page;
		if (!dma.block_addr[i])
			errx(1, "physical addresses are hidden; run as root");
	}
	close(pagemap);
	return dma;
}
