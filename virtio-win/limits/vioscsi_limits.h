/*
 * The transfer limits of a virtio-scsi adapter, and lists that keep within them.
 *
 * Nothing here needs a header, a library or a kernel, so the same code can be
 * tested outside Windows.
 *
 * SPDX-License-Identifier: BSD-3-Clause
 */
#ifndef VIOSCSI_LIMITS_H
#define VIOSCSI_LIMITS_H

#define VIOSCSI_PAGE_BYTES         4096u
#define VIOSCSI_SECTORS_PER_PAGE   8u

/* Every chain holds a request header and a response besides its data. */
#define VIOSCSI_HEADER_DESCRIPTORS 2u

#define VIOSCSI_MAX_PAGES          512u /* what the arrays of an SRB extension hold */
#define VIOSCSI_DIRECT_PAGES       32u  /* the default where each segment takes a ring entry */
#define VIOSCSI_BASIC_PAGES        16u  /* dump mode, and the least that the registry can ask for */
#define VIOSCSI_MAX_DESCRIPTORS    (VIOSCSI_MAX_PAGES + 1 + VIOSCSI_HEADER_DESCRIPTORS)

/* Bits of VIOSCSI_LIMITS.bound_by. */
#define VIOSCSI_BOUND_DRIVER       0x01u
#define VIOSCSI_BOUND_DIRECT       0x02u
#define VIOSCSI_BOUND_DUMP         0x04u
#define VIOSCSI_BOUND_REGISTRY     0x08u
#define VIOSCSI_BOUND_QUEUE_SIZE   0x10u
#define VIOSCSI_BOUND_SEG_MAX      0x20u
#define VIOSCSI_BOUND_MAX_SECTORS  0x40u
#define VIOSCSI_BOUND_NEGOTIATED   0x80u

typedef struct _VIOSCSI_DEVICE
{
    unsigned int queue_size; /* of the smallest request queue */
    unsigned int seg_max;
    unsigned int max_sectors;
    unsigned int indirect;
    /* The negotiated limit on one buffer's elements, or 0. Its feature bit is provisional. */
    unsigned int max_buf_elements;
} VIOSCSI_DEVICE;

/* Dump mode takes no notice of the other settings. */
typedef struct _VIOSCSI_SETTINGS
{
    unsigned int dump_mode;
    unsigned int has_physical_breaks;
    unsigned int physical_breaks; /* pages */
    unsigned int long_chains;     /* let an indirect chain exceed the ring and seg_max */
} VIOSCSI_SETTINGS;

typedef struct _VIOSCSI_LIMITS
{
    unsigned int max_transfer_length;
    unsigned int physical_breaks;
    unsigned int max_segments;
    unsigned int max_descriptors; /* the longest chain, headers included */
    unsigned int queue_depth;
    unsigned int bound_by; /* every limit that one page more would exceed */
} VIOSCSI_LIMITS;

/* Returns 0 if the device cannot take even one page; bound_by then says why. */
int VioScsiComputeLimits(const VIOSCSI_DEVICE *device, const VIOSCSI_SETTINGS *settings, VIOSCSI_LIMITS *limits);

/* The data segments of one command. The caller stores them; this holds only the last. */
typedef struct _VIOSCSI_LIST
{
    unsigned long long address;
    unsigned int length;
    unsigned int count;
    unsigned int capacity;
} VIOSCSI_LIST;

void VioScsiListStart(VIOSCSI_LIST *list, const VIOSCSI_LIMITS *limits);

/*
 * Adds a physical range, as part of the last segment if it follows on from it.
 * Afterwards, unless count is 0, store address and length as segment count - 1.
 * Returns 0 if the range does not fit, and then the command must not be sent.
 */
int VioScsiListAppend(VIOSCSI_LIST *list, unsigned long long address, unsigned int length);

#endif
