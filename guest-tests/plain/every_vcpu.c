/* Each vCPU uses the far end of its stack, calls `bump` once with its own arguments, and returns. */
#include "guest.h"

void entry(u32 cpu, u32 cpus)
{
    volatile u32 deep[60000];
    deep[0] = cpu;
    CHECK(bump(cpu, cpus) == cpu + cpus);
    CHECK(deep[0] == cpu);
    if (finished_last(cpus))
        report("cpus", cpus);
}
