/* Runs two-byte instructions that fault, and has the handler step over them. */
#include "kernel.h"

static void step_over(struct frame *frame)
{
    static u32 faults;
    report_nth("vector", faults, frame->vector);
    report_nth("rip", faults, frame->rip);
    report_nth("trap_flag", faults++, frame->rflags & TRAP_FLAG);
    frame->rip += 2;
}

PROBED static void fault(void)
{
    asm volatile("xor %%ecx, %%ecx;" SITE(divide) "div %%ecx" : : : "rax", "rcx", "rdx");
    asm volatile(SITE(undefined) "ud2");
    asm volatile(SITE(load_noncanonical) "mov (%%rcx), %%eax" : : "c"(1ul << 63) : "rax");
}

void kernel_main(void)
{
    handlers[DIVIDE_ERROR] = handlers[INVALID_OPCODE] = handlers[PROTECTION] = step_over;
    run_in_chosen_ring(fault);
}
