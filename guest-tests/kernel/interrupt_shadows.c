/* Relies on the one instruction after `sti` or `mov ss` running before any interrupt. */
#include "kernel.h"

extern char halt[], after_sti[], after_mov_ss[], first_touch[];

static void check_place(struct frame *frame)
{
    CHECK(frame->rip != (u64)halt);
    CHECK(frame->rip != (u64)after_sti);
    CHECK(frame->rip != (u64)after_mov_ss);
    CHECK(!(frame->rflags & TRAP_FLAG));
}

PROBED static void sleep(void) { asm volatile(SITE(sti_before_halt) "sti;" SITE(halt) "hlt; cli" : : : "memory"); }

/* The interrupt flag is set for one instruction, which lies in the shadow. */
PROBED static void blink(void) { asm volatile(SITE(sti_before_cli) "sti;" SITE(after_sti) "cli" : : : "memory"); }

PROBED static void load_stack_segment(void)
{
    asm volatile(SITE(mov_ss) "mov %0, %%ss;" SITE(after_mov_ss) "nop" : : "r"(KERNEL_DATA) : "memory");
}

static void skip_if_lost(struct frame *frame)
{
    if (frame->rip == (u64)first_touch)
        skip("this KVM loses an interrupt shadow across an exit, even without probes");
}

/* The first touch of a page exits to KVM, which then starts the instruction again. */
PROBED static void check_the_host(void)
{
    on_tick = skip_if_lost;
    raise_tick();
    asm volatile("sti;" SITE(first_touch) "incl 0x300000; nop; cli" : : : "memory");
    while (!ticks)
        asm volatile("sti; nop; nop; cli" : : : "memory");
    ticks = 0;
}

void kernel_main(void)
{
    const u64 rounds = 5 + SCALED(100);
    check_the_host();
    on_tick = check_place;
    for (u64 round = 0; round < rounds; round++) {
        raise_tick();
        blink();
        CHECK(ticks == 2 * round);
        sleep(); /* with the interrupt already pending */
        keep_timer_running();
        sleep(); /* until it comes */
        CHECK(ticks == 2 * round + 2);
    }

    enable_interrupts();
    for (u64 round = 0; round < 10 * rounds; round++) {
        keep_timer_running();
        load_stack_segment();
    }
    disable_interrupts();
    report("rounds", rounds);
}
