/* All vCPUs call `bump` at once, each a different number of times, and check their sums. */
#include "guest.h"

static u64 counts[64];

void entry(u32 cpu, u32 cpus)
{
    u64 sum = 0;
    start_together(cpus);
    while (counts[cpu] < SCALED(5000) + cpu)
        sum = bump(sum, ++counts[cpu]);
    CHECK(sum == sum_up_to(counts[cpu]));

    if (!finished_last(cpus))
        return;
    for (u32 each = 0; each < cpus; each++)
        report_nth("count", each, counts[each]);
    exit(0);
}
