/* What the test guest can do. These functions run inside it. */
#ifndef WORKLOADS_H
#define WORKLOADS_H

#include <stdint.h>

struct workload {
	const char *name;
	void (*run)(void);
};

/* Ends with an entry that has no name. */
extern const struct workload workloads[];

extern uint64_t rounds_wanted;
extern struct outcome {
	uint64_t rounds;
	/* Writes that went through or faulted against CR0.WP, and wrong values or interrupts. */
	uint64_t direct_errors, emulated_errors, key_errors, other_errors;
} outcome;

/* Halts for ever, with a timer interrupt now and then. */
void idle(void);

#endif
