/* Counts kernel events in this process and in the children that it starts afterwards. */
#ifndef COUNTERS_H
#define COUNTERS_H

/* An event is a function, FUNCTION+OFFSET, or a tracepoint as GROUP/NAME or GROUP/NAME:FILTER. */
void counters_add(char *event);
void counters_start(void);
/* As a JSON array, in the order in which they were added. */
void counters_print(void);

#endif
