/* Halts until the timer's one interrupt has come. */
#include "kernel.h"

PROBED void kernel_main(void)
{
    keep_timer_running();
    asm volatile("sti;" SITE(halt) "hlt; nop; cli" : : : "memory");
    CHECK(ticks == 1);
}
