/* Has breakpoints of its own, and prints where its handler finds each. */
#include "kernel.h"

static u32 breakpoints;

static void note(struct frame *frame) { report_nth("rip", breakpoints++, frame->rip); }

PROBED static void break_twice(void)
{
    asm volatile(SITE(first_int3) "int3;" SITE(between) "nop;" SITE(second_int3) "int3" : : : "memory");
}

static void loop(void)
{
    for (int round = 0; round < 3; round++)
        break_twice();
}

void kernel_main(void)
{
    handlers[BREAKPOINT] = note;
    run_in_chosen_ring(loop);
    report("breakpoints", breakpoints);
}
