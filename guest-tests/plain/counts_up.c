/* Calls `bump` with rising steps: a hundred times, then, after a byte of input, without end. */
#include "guest.h"

void entry(void)
{
    u64 step = 0;
    while (step < 100)
        bump(0, ++step);
    print("waiting\n");
    read_byte();
    for (;;) {
        bump(0, ++step);
        /* An exit, or jump probes would make more records than a test wants to read. */
        has_input();
    }
}
