/* The vCPUs race through the same code, once. Each five bytes of it start with an instruction of one. */
#include "guest.h"

#define RUNGS SCALED(5000)

u32 ladder(u32);
IN_TEXT(FUNCTION(ladder, ".rept " EXPANDED(RUNGS) "; push %rbx; pop %rbx; add $1, %edi; .endr; mov %edi, %eax; ret"));

void entry(u32 cpu, u32 cpus)
{
    allow_preemption();
    start_together(cpus);
    CHECK(ladder(cpu) == cpu + RUNGS);
    if (finished_last(cpus)) {
        report("instructions", cpus * (3 * RUNGS + 2));
        exit(0);
    }
}
