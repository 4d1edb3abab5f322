/* A virtio-scsi PCI device, taken from the kernel through sysfs. It is polled. Errors exit. */
#ifndef VIRTFIX_TRANSPORT_H
#define VIRTFIX_TRANSPORT_H

#include "ring.h"
#include "vioscsi_limits.h"

struct transport {
	uint64_t features; /* negotiated */
	VIOSCSI_DEVICE device;
	struct ring *ring; /* the first request queue */
	volatile uint16_t *doorbell;
};

/*
 * Starts the device at a PCI address, with the ring features that vioscsi takes and,
 * if `negotiate`, the provisional limit on a buffer's elements. It is reset at exit.
 */
struct transport transport_open(const char *address, bool negotiate);
void transport_kick(const struct transport *transport);

#endif
