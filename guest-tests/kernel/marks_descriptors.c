/* Loads a segment whose descriptor the CPU has to mark as accessed, and which lies beside a variable. */
#include "kernel.h"

struct { u64 gdt[8], counter; } volatile tables PAGE_ALIGNED;

void kernel_main(void)
{
    struct __attribute__((packed)) { u16 limit; void *base; } table;
    asm volatile("sgdt %0" : "=m"(table));
    memcpy((void *)tables.gdt, table.base, table.limit + 1);
    tables.gdt[7] = 0x00cf92000000ffff;
    table.base = (void *)tables.gdt, table.limit = sizeof tables.gdt - 1;
    asm volatile("lgdt %0; mov %1, %%fs" : : "m"(table), "r"(7 * 8) : "memory");
    tables.counter = 1;
    report("descriptor", tables.gdt[7]);
}
