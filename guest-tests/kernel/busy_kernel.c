/* Mixes timer interrupts, page faults and system calls, and prints only what does not depend on timing. */
#include "kernel.h"

#define ROUNDS (2 + SCALED(100))

static u64 page[512] PAGE_ALIGNED;
static u64 hash, faults, system_calls;

static void mix(u64 value) { hash = bump(hash * 0x100000001b3, value); }

static void map_on_demand(struct frame *frame)
{
    faults++;
    mix(frame->rip ^ frame->error ^ fault_address());
    map_page(fault_address() & -PAGE, page, OPEN);
}

static u64 serve(u64 argument)
{
    system_calls++;
    mix(argument);
    return hash;
}

static void touch_a_new_page(void)
{
    static volatile u64 *next = (u64 *)SPARE;
    keep_timer_running();
    *next += hash;
    asm volatile("" : : : "memory");
    mix(*next);
    next += PAGE / sizeof *next;
}

static void user_program(void)
{
    for (u64 round = 0; round < ROUNDS; round++) {
        u64 result, argument = round;
        touch_a_new_page();
        asm volatile("syscall" : "=a"(result), "+D"(argument) : : "rcx", "rdx", "rsi", "r8", "r9", "r10", "r11", "memory");
        mix(result);
    }
}

void kernel_main(void)
{
    handlers[PAGE_FAULT] = map_on_demand;
    handle_system_calls(serve);
    enable_interrupts();
    for (u64 round = 0; round < ROUNDS; round++)
        touch_a_new_page();
    run_in_ring3(user_program);
    while (!ticks)
        keep_timer_running();
    disable_interrupts();

    report("hash", hash);
    report("faults", faults);
    report("system_calls", system_calls);
}
