#include "device.h"

#include <err.h>
#include <linux/virtio_config.h>
#include <linux/virtio_scsi.h>
#include <string.h>

#include "ring_layout.h"

uint64_t device_offered_features(const struct settings *settings)
{
	/* QEMU offers the guest CHANGE and ANY_LAYOUT without asking us, and then passes them on. */
	return BIT(VIRTIO_SCSI_F_CHANGE) | BIT(VIRTIO_F_ANY_LAYOUT) | BIT(RING_F_VERSION_1) |
	       BIT(RING_F_INDIRECT_DESC) | BIT(RING_F_EVENT_IDX) | BIT(RING_F_PACKED) |
	       BIT(VU_F_LOG_ALL) | BIT(VU_F_PROTOCOL_FEATURES) |
	       (settings->max_buf_elements ? BIT(RING_F_MAX_BUF_ELEMENTS) : 0);
}

void device_start_ring(struct device *device, unsigned ring, const struct ring_place *place)
{
	bool limited = device->features & BIT(RING_F_MAX_BUF_ELEMENTS), control = ring == CONTROL_RING;
	struct queue *queue = &device->queues[ring];
	const char *fault;

	*queue = (struct queue){
		.device = device,
		.index = ring,
		.vq = {
			.memory = &device->memory,
			.desc = place->desc,
			.driver = place->driver,
			.device = place->device,
			.size = place->size,
			.packed = device->features & BIT(RING_F_PACKED),
			.indirect = device->features & BIT(RING_F_INDIRECT_DESC),
			.event_idx = device->features & BIT(RING_F_EVENT_IDX),
			.next_avail = place->base,
			.next_used = place->base, /* a stopped ring has nothing in flight */
		},
		.kick_fd = place->kick_fd,
		.call_fd = place->call_fd,
		.limit = limited ? device->setups[ring].limit : 0,
		.handler = control ? request_serve_control : request_serve_command,
		.latency_ns = device->settings->latency_us * UINT64_C(1000),
		.serial = device->settings->serial,
	};
	figures_ring_started(ring, device->features, place->size, queue->limit);
	if (limited && !queue->limit)
		queue_break(queue, "the front end negotiated an element limit, but sent none");
	else if ((fault = virtqueue_check(&queue->vq)))
		queue_break(queue, fault);
	else
		queue_start(queue);
}

void device_flush_disks(const struct device *device)
{
	for (unsigned target = 0; target < device->settings->targets; target++) {
		int error = disk_flush(&device->disks[target]);

		if (error)
			warnx("Cannot flush target %u: %s.", target, strerror(error));
	}
}
