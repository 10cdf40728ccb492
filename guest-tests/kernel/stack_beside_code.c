/* Takes timer interrupts on a stack that shares its page with a function that it keeps calling. */
#include "kernel.h"

u64 neighbour(u64);
void on_shared_stack(void (*)(void));

IN_WRITABLE_TEXT(".balign 4096\n" FUNCTION(neighbour, "lea 1(%rdi), %rax; ret") ".balign 4096\nshared_stack_top:");
IN_TEXT(FUNCTION(on_shared_stack, "push %rbp; mov %rsp, %rbp; mov $shared_stack_top, %esp; call *%rdi; leave; ret"));

static u64 calls;

static void check_stack(struct frame *frame) { CHECK(((u64)frame & -PAGE) == (u64)neighbour); }

static void loop(void)
{
    enable_interrupts();
    while (calls < SCALED(300) || ticks < 5) {
        keep_timer_running();
        calls = neighbour(calls);
    }
    disable_interrupts();
}

void kernel_main(void)
{
    on_tick = check_stack;
    on_shared_stack(loop);
    report("calls", calls);
}
