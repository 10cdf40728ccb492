/* Maps the end of 4 MiB of RAM and what follows it as writable, and writes over the end. */
#include "kernel.h"

#define RAM_END 0x400000

PROBED void overrun(void)
{
    for (u64 address = RAM_END - 16;; address += 8)
        asm volatile(SITE(store) "mov %0, (%0)" : : "r"(address) : "memory");
}

void kernel_main(void)
{
    *page_entry(root_table, RAM_END, 2) = RAM_END | OPEN | LARGE;
    run_in_chosen_ring(overrun);
}
