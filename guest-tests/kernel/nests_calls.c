/* Takes an interrupt in the middle of a function, and its handler calls another. */
#include "kernel.h"

PROBED static void in_handler(struct frame *frame) { CHECK(frame->vector == TIMER); }

PROBED static u64 interrupted(void)
{
    u64 before = ticks;
    raise_tick();
    enable_interrupts();
    while (ticks == before)
        ;
    disable_interrupts();
    return bump(before, 1) + 1;
}

void kernel_main(void)
{
    on_tick = in_handler;
    for (u64 round = 0; round < 3; round++)
        CHECK(interrupted() == round + 2);
}
