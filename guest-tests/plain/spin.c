/* All vCPUs call `bump` until a byte arrives on the serial port, and then check their sums. */
#include "guest.h"

static u64 counts[64];
static volatile bool stop;

/* Instructions of one byte, more than a jump covers. If one is skipped or repeated, it returns to the wrong place. */
void juggle(void);
IN_TEXT(FUNCTION(juggle, ".rept 3; push %rbx; pop %rbx; .endr; ret") "ud2");

void entry(u32 cpu, u32 cpus)
{
    u64 sum = 0;
    start_together(cpus);
    if (cpu == 0)
        print("spinning\n");
    do {
        sum = bump(sum, ++counts[cpu]);
        juggle();
        /* Each look is an exit, which also keeps the records of jump probes few. */
        if (counts[cpu] % 16 == 0 && has_input())
            stop = true;
    } while (!stop);
    /* Doubled, so that both sides wrap alike in a long run. */
    CHECK(2 * sum == counts[cpu] * (counts[cpu] + 1));

    if (!finished_last(cpus))
        return;
    for (u32 each = 0; each < cpus; each++)
        report_nth("count", each, counts[each]);
    exit(0);
}
