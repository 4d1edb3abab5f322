#include "transport.h"

#include <err.h>
#include <linux/virtio_config.h>
#include <linux/virtio_scsi.h>

#include "dma.h"
#include "pci.h"

/* Of the selected queue. */
static uint32_t read_max_buf_elements(const struct pci_registers *registers)
{
	uint32_t limit = registers->max_buf_elements ? *registers->max_buf_elements : 0;

	if (!limit)
		errx(1, "the device offers a limit on a buffer's elements, but gives none");
	return limit;
}

struct transport transport_open(const char *address, bool negotiate)
{
	struct dma rings = dma_alloc((REQUEST_QUEUE + 1) * DMA_BLOCK_BYTES);
	struct pci_registers registers = pci_open(address);
	volatile struct virtio_pci_common_cfg *common = registers.common;
	volatile uint32_t *scsi = registers.scsi;
	struct transport transport = {0};

	transport.features = pci_agree_features(BIT(RING_F_VERSION_1) | BIT(RING_F_PACKED) |
						BIT(RING_F_INDIRECT_DESC) | BIT(RING_F_EVENT_IDX) |
						(negotiate ? BIT(RING_F_MAX_BUF_ELEMENTS) : 0));
	for (uint16_t queue = 0; queue <= REQUEST_QUEUE; queue++) {
		common->queue_select = queue;
		ring_free(transport.ring); /* only the last of them is ever used */
		transport.ring = pci_enable_queue(transport.features,
						  dma_at(&rings, queue * DMA_BLOCK_BYTES));
	}
	transport.doorbell = pci_doorbell();
	transport.device = (VIOSCSI_DEVICE){
		.queue_size = common->queue_size,
		.seg_max = scsi[offsetof(struct virtio_scsi_config, seg_max) / sizeof(*scsi)],
		.max_sectors = scsi[offsetof(struct virtio_scsi_config, max_sectors) / sizeof(*scsi)],
		.indirect = !!(transport.features & BIT(RING_F_INDIRECT_DESC)),
	};
	if (transport.features & BIT(RING_F_MAX_BUF_ELEMENTS))
		transport.device.max_buf_elements = read_max_buf_elements(&registers);
	common->device_status |= VIRTIO_CONFIG_S_DRIVER_OK;
	return transport;
}

void transport_kick(const struct transport *transport)
{
	if (ring_needs_kick(transport->ring))
		*transport->doorbell = REQUEST_QUEUE;
}
