/*
 * The transfer limits of a virtio-scsi adapter, and lists that keep within them.
 *
 * Limits are compared in pages. Reaching pages from the device's values takes
 * only division and subtraction, so none of them can cause an overflow.
 *
 * SPDX-License-Identifier: BSD-3-Clause
 */
#include "vioscsi_limits.h"

typedef struct _PAGE_BOUND
{
    unsigned int pages;
    unsigned int reasons;
} PAGE_BOUND;

static void Tighten(PAGE_BOUND *bound, unsigned int pages, unsigned int reason)
{
    if (pages < bound->pages)
    {
        bound->pages = pages;
        bound->reasons = 0;
    }
    if (pages == bound->pages)
    {
        bound->reasons |= reason;
    }
}

/* A transfer that starts inside a page touches one page more than its length. */
static unsigned int PagesInSegments(unsigned int segments)
{
    return segments > 1 ? segments - 1 : 0;
}

static unsigned int PagesInChain(unsigned int descriptors)
{
    return descriptors > VIOSCSI_HEADER_DESCRIPTORS ? PagesInSegments(descriptors - VIOSCSI_HEADER_DESCRIPTORS) : 0;
}

static void TightenBySettings(PAGE_BOUND *bound, const VIOSCSI_DEVICE *device, const VIOSCSI_SETTINGS *settings)
{
    if (settings->dump_mode)
    {
        Tighten(bound, VIOSCSI_BASIC_PAGES, VIOSCSI_BOUND_DUMP);
    }
    else if (settings->has_physical_breaks)
    {
        unsigned int pages = settings->physical_breaks;

        Tighten(bound, pages < VIOSCSI_BASIC_PAGES ? VIOSCSI_BASIC_PAGES : pages, VIOSCSI_BOUND_REGISTRY);
    }
    else if (!device->indirect)
    {
        Tighten(bound, VIOSCSI_DIRECT_PAGES, VIOSCSI_BOUND_DIRECT);
    }
}

static void TightenByDevice(PAGE_BOUND *bound, const VIOSCSI_DEVICE *device, const VIOSCSI_SETTINGS *settings)
{
    /* Only an indirect table can hold more descriptors than the ring. */
    int hasTable = device->indirect && device->queue_size;
    int longChains = hasTable && settings->long_chains && !settings->dump_mode;

    if (device->max_buf_elements)
    {
        /* The device has named its true limit, so there is nothing to opt in to. */
        Tighten(bound, PagesInChain(device->max_buf_elements), VIOSCSI_BOUND_NEGOTIATED);
        longChains = hasTable;
    }
    else if (!longChains)
    {
        Tighten(bound, PagesInSegments(device->seg_max), VIOSCSI_BOUND_SEG_MAX);
    }
    if (!longChains)
    {
        Tighten(bound, PagesInChain(device->queue_size), VIOSCSI_BOUND_QUEUE_SIZE);
    }

    /* max_sectors is a hint, and Windows cannot follow one that is below a page. */
    if (device->max_sectors >= VIOSCSI_SECTORS_PER_PAGE)
    {
        Tighten(bound, device->max_sectors / VIOSCSI_SECTORS_PER_PAGE, VIOSCSI_BOUND_MAX_SECTORS);
    }
}

int VioScsiComputeLimits(const VIOSCSI_DEVICE *device, const VIOSCSI_SETTINGS *settings, VIOSCSI_LIMITS *limits)
{
    PAGE_BOUND bound;

    bound.pages = VIOSCSI_MAX_PAGES;
    bound.reasons = VIOSCSI_BOUND_DRIVER;
    TightenBySettings(&bound, device, settings);
    TightenByDevice(&bound, device, settings);

    limits->bound_by = bound.reasons;
    limits->max_transfer_length = bound.pages * VIOSCSI_PAGE_BYTES;
    limits->max_segments = bound.pages + 1;
    limits->physical_breaks = limits->max_segments;
    limits->max_descriptors = limits->max_segments + VIOSCSI_HEADER_DESCRIPTORS;
    limits->queue_depth = device->queue_size / (device->indirect ? 1 : limits->max_descriptors);
    return bound.pages != 0;
}

void VioScsiListStart(VIOSCSI_LIST *list, const VIOSCSI_LIMITS *limits)
{
    list->address = 0;
    list->length = 0;
    list->count = 0;
    list->capacity = limits->max_segments;
}

int VioScsiListAppend(VIOSCSI_LIST *list, unsigned long long address, unsigned int length)
{
    if (length == 0)
    {
        return 1; /* QEMU stops a device that is given an empty descriptor */
    }
    if (list->count && address > list->address && address - list->address == list->length &&
        length <= ~0u - list->length)
    {
        list->length += length;
        return 1;
    }
    if (list->count >= list->capacity)
    {
        return 0;
    }
    list->address = address;
    list->length = length;
    list->count++;
    return 1;
}
