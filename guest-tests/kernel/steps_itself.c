/* Single-steps through `stepped` with the trap flag, and prints each stop. */
#include "kernel.h"

void stepped(void);
IN_TEXT(FUNCTION(stepped, "mov $5, %eax; push %rax; bswap %eax; pop %rcx; imul %ecx, %eax; jmp 1f; 1: nop; ret"));

static void note(struct frame *frame)
{
    static u32 steps;
    const u64 single_step = 1 << 14;
    u64 status;
    asm volatile("mov %%dr6, %0; mov %1, %%dr6" : "=&r"(status) : "r"(0xffff0ff0ul));
    report_nth("rip", steps, frame->rip);
    report_nth("cause", steps++, status & (single_step | 0xf));
}

static void step(void)
{
    asm volatile("pushf; orq %0, (%%rsp); popf; call stepped; pushf; andq %1, (%%rsp); popf; nop"
                 : : "i"(TRAP_FLAG), "i"(~TRAP_FLAG) : "rax", "rcx", "memory");
}

void kernel_main(void)
{
    handlers[DEBUG] = note;
    run_in_chosen_ring(step);
}
