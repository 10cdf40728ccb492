/* Calls `work` in a loop while the timer's handler calls it too. */
#include "kernel.h"

/* One instruction that is easy to emulate and one that is not. */
u64 work(u64);
IN_TEXT(FUNCTION(work, "lea 1(%rdi), %rax\n" SITE(work_swap) "bswap %rax; ret"));

static u64 main_calls, handler_calls;

static void call_work(u64 argument) { CHECK(work(argument) == __builtin_bswap64(argument + 1)); }

static void tick(struct frame *frame)
{
    CHECK(frame->rip >= 0x100000 && frame->rip < (u64)root_table); /* in the image, and not in a copy */
    CHECK(!(frame->rflags & TRAP_FLAG));
    call_work(1ul << 32 | handler_calls++);
}

static void loop(void)
{
    while (main_calls < SCALED(3000) || ticks < 10) {
        keep_timer_running();
        call_work(main_calls++);
    }
}

void kernel_main(void)
{
    on_tick = tick;
    enable_interrupts();
    run_in_chosen_ring(loop);
    disable_interrupts();
    report("main_calls", main_calls);
    report("handler_calls", handler_calls);
}
