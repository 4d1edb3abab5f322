/* A ring and the thread that serves it. */
#ifndef VIRTFIX_QUEUE_H
#define VIRTFIX_QUEUE_H

#include <pthread.h>

#include "figures.h"
#include "virtqueue.h"

struct device;
struct queue;

/* Executes a buffer. Returns NULL, or why the queue cannot go on. */
typedef const char *queue_handler(struct queue *queue, const struct chain *chain,
				  struct outcome *outcome);

struct queue {
	/* Set while no worker runs. */
	struct device *device;
	unsigned index;
	struct virtqueue vq;
	int kick_fd, call_fd;
	unsigned limit; /* negotiated elements per buffer, or 0 */
	queue_handler *handler;
	uint64_t latency_ns;
	bool serial;
	bool broken; /* until the driver sets the ring up again */

	bool running, stopping;
	pthread_t worker;
	int stop_fd;
	struct chain chain;
	/* Commands are executed at once, and wait here, oldest first, for their latency to pass. */
	struct held_buffer {
		struct used_buffer used;
		uint64_t due_ns;
	} *held;
	unsigned held_first, held_count;
};

void queue_start(struct queue *queue);

/* Returns once every buffer that was taken from the ring is back in it. */
void queue_stop(struct queue *queue);

/* Returns once every buffer that was available at the call is used. */
void queue_flush(struct queue *queue);

void queue_break(struct queue *queue, const char *fault);

#endif
