/* Two vCPUs count together under a lock. Each number goes through `easy`, and now and then through `hard` too. */
#include "guest.h"

PROBED u64 easy(u64 number) { return number + 0x1000; }
PROBED u64 hard(u64 number) { return number + 0x2000; }

static volatile u32 locked;
static volatile u64 next;

void entry(u32 cpu, u32 cpus)
{
    allow_preemption();
    start_together(cpus);
    /* More than a log holds, at any scale. */
    for (u32 turn = 0; turn < 50000; turn++) {
        while (__atomic_exchange_n(&locked, 1, __ATOMIC_ACQUIRE))
            asm volatile("pause");
        easy(next++);
        if (turn % 5000 == cpu)
            hard(next++);
        __atomic_store_n(&locked, 0, __ATOMIC_RELEASE);
    }
    if (finished_last(cpus)) {
        report("numbers", next);
        exit(0);
    }
}
