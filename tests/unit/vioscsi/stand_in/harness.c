/* Starts the toy driver and gives it one request. Settings and the registry are the environment. */
#include <stdio.h>

#include "vioscsi.h"

static struct { ULONG ring, max_sectors; } device;
static unsigned errors_logged;

static BOOLEAN look_up(const char *name, void *value)
{
	if (getenv(name))
		*(ULONG *)value = (ULONG)atoll(getenv(name));
	return getenv(name) != NULL;
}

static ULONG setting(const char *name, ULONG value)
{
	look_up(name, &value);
	return value;
}

static void learn(PADAPTER_EXTENSION adapter)
{
	device.ring = setting("ring", 256);
	adapter->scsi_config.num_queues = 3;
	adapter->scsi_config.seg_max = setting("seg_max", 1022);
	adapter->scsi_config.max_sectors = device.max_sectors = setting("max_sectors", 0xFFFF);
	adapter->indirect = setting("indirect", 1);
	adapter->dump_mode = setting("dump", 0);
}

#include "helper.c"
#include "vioscsi.c"

int main(void)
{
	static ADAPTER_EXTENSION adapter;
	static SRB_EXTENSION extension;
	static STOR_SCATTER_GATHER_LIST list;
	PORT_CONFIGURATION_INFORMATION config = {0};
	SCSI_REQUEST_BLOCK srb = {setting("function", 0), setting("write", 0) * SRB_FLAGS_DATA_OUT,
				  .length = 1, .list = &list, .extension = &extension};
	ULONG carried = 0, sent = 0, found = VioScsiFindAdapter(&adapter, &config) == SP_RETURN_FOUND;
	VirtIOSCSICmd reset = {0};

	list.NumberOfElements = setting("pages", 1);
	for (ULONG i = 0; i < list.NumberOfElements; i++) {
		list.List[i].PhysicalAddress.QuadPart = (i + i / setting("run", 1)) * PAGE_SIZE;
		list.List[i].Length = PAGE_SIZE;
	}
	if (found && (sent = VioScsiBuildIo(&adapter, &srb))) {
		if (setting("answered", 1))
			extension.cmd.resp.cmd.response = 0;
		HandleResponse(&adapter, &extension.cmd);
	}
	for (ULONG i = 0; i < extension.out + extension.in; i++)
		carried += extension.psgl[i].length / PAGE_SIZE;
	DeviceReset(&reset);
	printf("found=%u logged=%u length=%u breaks=%u depth=%u\n", found, errors_logged,
	       config.MaximumTransferLength, config.NumberOfPhysicalBreaks, adapter.queue_depth);
	printf("sent=%u out=%u in=%u carried=%u status=%u moved=%u completions=%u reset=%u\n", sent,
	       extension.out, extension.in, carried, srb.status, srb.length, srb.completions,
	       reset.resp.tmf.response);
	return 0;
}
