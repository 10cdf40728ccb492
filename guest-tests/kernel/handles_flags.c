/* Saves and restores the flags, returns with iretq, and makes system calls. */
#include "kernel.h"

#define ARITHMETIC_FLAGS 0x8c5

static u64 seen[4], handler_cs;

PROBED static void save_and_restore(void)
{
    asm volatile("xor %%eax, %%eax; stc;" SITE(push_flags) "pushf; pop %0" : "=r"(seen[0]) : : "rax");
    asm volatile("push $0x8c2;" SITE(pop_flags) "popf; pushf; pop %0" : "=r"(seen[1]));
    asm volatile("mov %%rsp, %%rdx; mov %%ss, %%eax; push %%rax; push %%rdx; push $0x83\n"
                 "mov %%cs, %%eax; push %%rax; push $returned\n"
                 SITE(return_to_self) "iretq; ud2\n"
                 SITE(returned) "pushf; pop %0"
                 : "=r"(seen[2]) : : "rax", "rdx");
}

static u64 triple(u64 argument)
{
    asm volatile("mov %%cs, %0" : "=r"(handler_cs));
    return 3 * argument;
}

PROBED static void call_the_kernel(void)
{
    u64 result, argument = 14;
    asm volatile(SITE(system_call) "syscall;" SITE(system_call_done) "mov %%r11, %0"
                 : "=r"(seen[3]), "=a"(result), "+D"(argument) : : "rcx", "rdx", "rsi", "r8", "r9", "r10", "r11");
    CHECK(result == 42);
}

void kernel_main(void)
{
    run_in_chosen_ring(save_and_restore);
    handle_system_calls(triple);
    run_in_ring3(call_the_kernel);
    report("handler_ring", handler_cs & 3);
    for (u32 i = 0; i < COUNT(seen); i++) {
        CHECK(!(seen[i] & TRAP_FLAG));
        report_nth("flags", i, seen[i] & ARITHMETIC_FLAGS);
    }
}
