/* Something for a debugger to look at. Every vCPU sums squares, and the last to finish reports, and crashes if told to. */
#include "guest.h"

volatile u64 rounds = 5, bonus, crashes;
u64 sums[64], calls[64];

PROBED u64 square(u64 side) { return side * side; }

PROBED void add_square(u32 cpu, u64 side)
{
    sums[cpu] = bump(sums[cpu], square(side));
    calls[cpu]++;
}

PROBED u64 follow(volatile u64 *pointer) { return *pointer + 1; }

void entry(u32 cpu, u32 cpus)
{
    start_together(cpus);
    for (u64 side = 1; side <= rounds; side++)
        add_square(cpu, side);
    if (!finished_last(cpus))
        return;
    for (u32 each = 0; each < cpus; each++) {
        report_nth("sum", each, sums[each] + bonus);
        report_nth("calls", each, calls[each]);
    }
    exit(crashes ? follow((u64 *)0x7654321000) : 0);
}
