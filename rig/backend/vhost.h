/* librte_vhost: the socket, the memory table and the rings' addresses. */
#ifndef VIRTFIX_VHOST_H
#define VIRTFIX_VHOST_H

#include "disk.h"
#include "settings.h"

/* Serves front ends on a thread of the library's. Exits with a message on failure. */
void vhost_start(const struct settings *settings, const struct disk *disks);

/* Drains every queue, and removes the socket. */
void vhost_stop(void);

#endif
