#include "ring.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define MAX_TABLE_ELEMENTS 65536 /* a split descriptor's `next` has 16 bits */

/* Private state by id, so that nothing the device writes can corrupt the free list. */
struct entry {
	void *token;
	unsigned slots; /* nonzero while the device holds the buffer with this id */
	uint16_t next;  /* free list; in a split ring, also the buffer's next descriptor */
};

struct ring {
	struct ring_config config;
	struct ring_areas areas;
	uint16_t next_avail, next_used; /* split: indexes; packed: positions */
	uint16_t free_id;
	unsigned free_slots;
	unsigned unkicked; /* steps that next_avail took since ring_needs_kick() */
	struct entry entries[];
};

static size_t driver_bytes(const struct ring_config *config)
{
	if (config->packed)
		return sizeof(struct packed_event);
	return sizeof(struct split_avail) + (config->size + 1) * sizeof(uint16_t);
}

static size_t device_bytes(const struct ring_config *config)
{
	if (config->packed)
		return sizeof(struct packed_event);
	return sizeof(struct split_used) + config->size * sizeof(struct split_used_entry) +
	       sizeof(uint16_t);
}

/* Each area starts a cache line, since each has its own writer. */
static size_t whole_lines(size_t bytes)
{
	return (bytes + 63) & ~(size_t)63;
}

static struct ring_memory after(struct ring_memory memory, size_t bytes)
{
	bytes = whole_lines(bytes);
	return (struct ring_memory){(char *)memory.host + bytes, memory.addr + bytes};
}

size_t ring_bytes(const struct ring_config *config)
{
	return whole_lines(ring_table_bytes(config->size)) + whole_lines(driver_bytes(config)) +
	       whole_lines(device_bytes(config));
}

struct ring *ring_new(const struct ring_config *config, struct ring_memory memory)
{
	unsigned size = config->size;
	struct ring *ring;

	if (!size || size > RING_MAX_SIZE || (!config->packed && (size & (size - 1))) ||
	    memory.addr % 16) {
		errno = EINVAL;
		return NULL;
	}
	ring = calloc(1, sizeof(*ring) + size * sizeof(ring->entries[0]));
	if (!ring)
		return NULL;

	memset(memory.host, 0, ring_bytes(config));
	ring->config = *config;
	ring->areas.desc = memory;
	ring->areas.driver = after(memory, ring_table_bytes(size));
	ring->areas.device = after(ring->areas.driver, driver_bytes(config));
	ring->next_avail = ring->next_used = config->packed ? PACKED_WRAP : 0;
	ring->free_slots = size;
	for (unsigned id = 0; id < size; id++)
		ring->entries[id].next = (uint16_t)(id + 1);
	return ring;
}

void ring_free(struct ring *ring)
{
	free(ring);
}

struct ring_areas ring_areas(const struct ring *ring)
{
	return ring->areas;
}

unsigned ring_free_slots(const struct ring *ring)
{
	return ring->free_slots;
}

static uint16_t element_flags(const struct ring_element *element, bool more)
{
	return (element->device_writes ? RING_DESC_WRITE : 0) | (more ? RING_DESC_NEXT : 0);
}

static void fill_table(const struct ring *ring, void *table, const struct ring_element *elements,
		       unsigned count)
{
	for (unsigned i = 0; i < count; i++) {
		const struct ring_element *e = &elements[i];

		if (ring->config.packed)
			((struct packed_desc *)table)[i] =
				(struct packed_desc){e->addr, e->len, 0, element_flags(e, false)};
		else
			((struct split_desc *)table)[i] = (struct split_desc){
				e->addr, e->len, element_flags(e, i + 1 < count), (uint16_t)(i + 1)};
	}
}

/* What goes into the ring itself: `direct` elements, then perhaps a pointer to a table. */
struct chain {
	const struct ring_element *elements;
	unsigned direct, slots;
	struct ring_element pointer;
};

static const struct ring_element *chain_link(const struct chain *chain, unsigned i, uint16_t *flags)
{
	if (i == chain->direct) {
		*flags = RING_DESC_INDIRECT;
		return &chain->pointer;
	}
	*flags = element_flags(&chain->elements[i], i + 1 < chain->slots);
	return &chain->elements[i];
}

static void publish_split(struct ring *ring, const struct chain *chain)
{
	struct split_desc *desc = ring->areas.desc.host;
	struct split_avail *avail = ring->areas.driver.host;

	avail->ring[ring->next_avail % ring->config.size] = ring->free_id;
	for (unsigned i = 0; i < chain->slots; i++) {
		uint16_t flags, id = ring->free_id;
		const struct ring_element *e = chain_link(chain, i, &flags);

		ring->free_id = ring->entries[id].next;
		desc[id] = (struct split_desc){e->addr, e->len, flags, ring->free_id};
	}
	RING_STORE(avail->idx, ++ring->next_avail);
	ring->unkicked++;
}

static void publish_packed(struct ring *ring, const struct chain *chain)
{
	struct packed_desc *desc = ring->areas.desc.host;

	/* Last to first: the head's flags hand over the whole list. */
	for (unsigned i = chain->slots; i--;) {
		uint16_t flags, at = packed_advance(ring->next_avail, i, ring->config.size);
		const struct ring_element *e = chain_link(chain, i, &flags);
		struct packed_desc *d = &desc[packed_slot(at)];

		d->addr = e->addr;
		d->len = e->len;
		d->id = ring->free_id;
		RING_STORE(d->flags, flags | packed_avail_bits(at));
	}
	ring->free_id = ring->entries[ring->free_id].next;
	ring->next_avail = packed_advance(ring->next_avail, chain->slots, ring->config.size);
	ring->unkicked += chain->slots;
}

int ring_add(struct ring *ring, const struct ring_element *elements, unsigned count,
	     const struct ring_table *table, void *token)
{
	struct chain chain = {.elements = elements, .direct = table ? table->direct : count};
	unsigned indirect = count - chain.direct;

	if (!count || (table && (chain.direct >= count || (ring->config.packed && chain.direct))))
		return -EINVAL;
	chain.slots = chain.direct + (table != NULL);
	if (chain.slots > ring->config.size || indirect > MAX_TABLE_ELEMENTS)
		return -E2BIG;
	if (chain.slots > ring->free_slots)
		return -ENOSPC;

	if (table) {
		fill_table(ring, table->memory.host, elements + chain.direct, indirect);
		chain.pointer.addr = table->memory.addr;
		chain.pointer.len = (uint32_t)ring_table_bytes(indirect);
	}
	ring->entries[ring->free_id].token = token;
	ring->entries[ring->free_id].slots = chain.slots;
	ring->free_slots -= chain.slots;
	if (ring->config.packed)
		publish_packed(ring, &chain);
	else
		publish_split(ring, &chain);
	return 0;
}

bool ring_needs_kick(struct ring *ring)
{
	unsigned steps = ring->unkicked, size = ring->config.size;
	struct split_used *used = ring->areas.device.host;

	if (!steps)
		return false;
	ring->unkicked = 0;
	RING_FENCE();
	if (ring->config.packed) {
		struct packed_event *event = ring->areas.device.host;
		uint16_t flags = RING_LOAD(event->flags);

		if (flags != PACKED_EVENT_AT_DESC)
			return flags != PACKED_EVENT_DISABLE;
		return packed_event_passed(RING_LOAD(event->position), ring->next_avail, steps, size);
	}
	if (ring->config.event_idx)
		return split_event_passed(RING_LOAD(*split_avail_event(used, size)), ring->next_avail,
					  steps);
	return !(RING_LOAD(used->flags) & SPLIT_SUPPRESS);
}

static struct packed_desc *next_used_desc(const struct ring *ring)
{
	return (struct packed_desc *)ring->areas.desc.host + packed_slot(ring->next_used);
}

static bool has_used(const struct ring *ring)
{
	struct split_used *used = ring->areas.device.host;

	if (ring->config.packed)
		return packed_state_bits(RING_LOAD(next_used_desc(ring)->flags)) ==
		       packed_used_bits(ring->next_used);
	return RING_LOAD(used->idx) != ring->next_used;
}

int ring_get_used(struct ring *ring, void **token, uint32_t *written)
{
	struct split_used *used = ring->areas.device.host;
	struct split_used_entry got;
	struct entry *head, *tail;

	if (!has_used(ring))
		return 0;
	if (ring->config.packed) {
		const struct packed_desc *d = next_used_desc(ring);

		got = (struct split_used_entry){d->id, d->flags & RING_DESC_WRITE ? d->len : 0};
	} else {
		got = used->ring[ring->next_used % ring->config.size];
	}
	if (got.id >= ring->config.size || !ring->entries[got.id].slots)
		return -EPROTO;

	head = tail = &ring->entries[got.id];
	if (ring->config.packed) {
		ring->next_used = packed_advance(ring->next_used, head->slots, ring->config.size);
	} else {
		ring->next_used++;
		for (unsigned i = 1; i < head->slots; i++)
			tail = &ring->entries[tail->next];
	}
	tail->next = ring->free_id;
	ring->free_id = (uint16_t)got.id;
	ring->free_slots += head->slots;
	head->slots = 0;
	*token = head->token;
	*written = got.len;
	return 1;
}

bool ring_arm_interrupt(struct ring *ring)
{
	struct packed_event *event = ring->areas.driver.host;
	struct split_avail *avail = ring->areas.driver.host;

	if (ring->config.packed) {
		RING_STORE(event->position, ring->next_used);
		RING_STORE(event->flags,
			   ring->config.event_idx ? PACKED_EVENT_AT_DESC : PACKED_EVENT_ENABLE);
	} else if (ring->config.event_idx) {
		RING_STORE(*split_used_event(avail, ring->config.size), ring->next_used);
	} else {
		RING_STORE(avail->flags, 0);
	}
	RING_FENCE();
	return !has_used(ring);
}

void ring_suppress_interrupts(struct ring *ring)
{
	struct packed_event *event = ring->areas.driver.host;
	struct split_avail *avail = ring->areas.driver.host;

	if (ring->config.packed)
		RING_STORE(event->flags, PACKED_EVENT_DISABLE);
	else if (ring->config.event_idx) /* the flag must stay 0, so name an event just past */
		RING_STORE(*split_used_event(avail, ring->config.size), (uint16_t)(ring->next_used - 1));
	else
		RING_STORE(avail->flags, SPLIT_SUPPRESS);
}
