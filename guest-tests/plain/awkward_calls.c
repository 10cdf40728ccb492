/* Calls and returns in the ways that trip up a tracer. The first byte of serial input chooses one. */
#include "guest.h"

u64 recurse(u64 depth), first_link(u64), count_down(u64), computed_jump(u64);
/* Leaves this stack's pointer in `from`, and returns on the stack `to`. */
void switch_stacks(void *volatile *from, void *to);

IN_TEXT(FUNCTION(recurse, "xor %eax, %eax; test %rdi, %rdi; jz 1f; dec %rdi; call recurse; inc %rax; 1: ret")
        FUNCTION(first_link, "inc %rdi; jmp second_link")
        FUNCTION(second_link, "inc %rdi; lea unprobed_link(%rip), %rax; jmp *%rax")
        FUNCTION(unprobed_link, "lea 1(%rdi), %rax; ret")
        FUNCTION(count_down, "1: dec %rdi; jnz 1b; mov $7, %eax; ret")
        FUNCTION(computed_jump, "lea 1f(%rip), %rax; lea (%rax, %rdi, 8), %rax; jmp *%rax\n"
                                ".balign 8; 1: mov $10, %eax; ret; .balign 8;" SITE(second_case) "mov $20, %eax; ret")
        FUNCTION(switch_stacks, "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
                                "mov %rsp, (%rdi); mov %rsi, %rsp\n"
                                "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret"));

/* Its ordinary way on is the return address of the call that is abandoned. */
void catcher(u64 throws);
IN_TEXT(FUNCTION(catcher, "push %rbx; mov %rsp, %rbx; call middle; caught: pop %rbx; ret")
        FUNCTION(middle, "call thrower; ret")
        FUNCTION(thrower, "test %rdi, %rdi; jnz 1f; ret; 1: mov %rbx, %rsp; jmp caught"));

static void *volatile task, *volatile scheduler;
static volatile u32 turn;

PROBED static u64 yield(u64 round) { return switch_stacks(&task, scheduler), round * 2; }
PROBED static u64 resume(u64 round) { return switch_stacks(&scheduler, task), round * 3; }

static void run_task(void)
{
    for (u64 round = 0;; round++)
        CHECK(yield(round) == round * 2);
}

void entry(u32 cpu, u32 cpus)
{
    static void *stack[1024];
    static volatile u8 choice;
    if (cpu == 0) {
        stack[1000] = run_task;
        task = &stack[1000 - 6];
        choice = read_byte();
    }
    start_together(cpus);
    switch (choice) {
    case 'r':
        report("depth", recurse(SCALED(10000)));
        break;
    case 't':
        CHECK(first_link(1) == 4 && first_link(10) == 13 && count_down(5) == 7);
        break;
    case 'c':
        CHECK(computed_jump(0) == 10 && computed_jump(1) == 20 && computed_jump(1) == 20);
        break;
    case 'j':
        for (u64 round = 0; round < 4; round++)
            catcher(round != 2);
        break;
    case 's': /* The vCPUs take turns at running the one task. */
        for (u32 round = cpu; round < 6; round += cpus) {
            while (turn != round)
                asm volatile("pause");
            CHECK(resume(round) == round * 3);
            turn++;
        }
    }
    if (finished_last(cpus))
        exit(0);
}
