/* A call waits in one address space, while another with a lower stack of its own makes calls. */
#include "kernel.h"

static u64 other_root[512] PAGE_ALIGNED;
static u8 stacks[2][2 * PAGE] PAGE_ALIGNED;
static volatile u64 sum;

void call_on_stack(void (*function)(void), void *stack);
IN_TEXT(FUNCTION(call_on_stack, "push %rbp; mov %rsp, %rbp; mov %rsi, %rsp; call *%rdi; leave; ret"));

PROBED void inner(u64 step) { sum += step * 0x10001; }

PROBED void outer(u64 step)
{
    inner(step);
    sum += 0x10000;
}

PROBED static void other_process(void)
{
    for (u64 step = 0; step < 5; step++)
        outer(step);
}

PROBED void wait(void)
{
    outer(7);
    load_root(other_root);
    call_on_stack(other_process, stacks[0] + sizeof *stacks - 16);
    load_root(root_table);
    sum += 0x10000;
}

void kernel_main(void)
{
    map_kernel(other_root);
    for (int round = 0; round < 3; round++)
        call_on_stack(wait, stacks[1] + sizeof *stacks - 16);
}
