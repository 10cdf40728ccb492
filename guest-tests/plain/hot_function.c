/* Spends nine tenths of its time in `hot` and the rest in `warm`, until the time-out. */
#include "guest.h"

#define SPIN(turns) for (volatile u32 turn = 0; turn < (turns); turn++)

PROBED static void hot(void) { SPIN(9000); }
PROBED static void warm(void) { SPIN(1000); }

void entry(void)
{
    allow_preemption();
    for (;;) {
        hot();
        warm();
    }
}
