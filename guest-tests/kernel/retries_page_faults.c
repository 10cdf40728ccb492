/* Faults on probed instructions, maps the page in the handler, and retries. */
#include "kernel.h"

static volatile u64 page[512] PAGE_ALIGNED = {7};

static void map_and_retry(struct frame *frame)
{
    static u32 faults;
    report_nth("rip", faults, frame->rip);
    report_nth("flags", faults, frame->rflags & (TRAP_FLAG | INTERRUPT_FLAG | CARRY_FLAG));
    report_nth("error", faults, frame->error);
    report_nth("address", faults++, fault_address());
    map_page(fault_address() & -PAGE, page, OPEN);
}

PROBED static void touch_pages(void)
{
    u64 value;
    asm volatile("stc;" SITE(load) "mov (%1), %0" : "=r"(value) : "r"(SPARE) : "memory");
    CHECK(value == 7);
    asm volatile("clc;" SITE(multiply) "imul (%1), %0" : "+r"(value) : "r"(SPARE + PAGE) : "memory");
    CHECK(value == 49);
    asm volatile("stc;" SITE(store) "mov %0, (%1)" : : "r"(value), "r"(SPARE + 2 * PAGE) : "memory");
    CHECK(page[0] == 49);
    asm volatile("clc;" SITE(add_to_read_only) "add %0, (%1)" : : "r"(value), "r"(SPARE + 3 * PAGE) : "memory");
    CHECK(page[0] == 98);
}

void kernel_main(void)
{
    asm volatile("mov %%cr0, %%rax; bts $16, %%rax; mov %%rax, %%cr0" : : : "rax"); /* ring 0 obeys read-only pages */
    handlers[PAGE_FAULT] = map_and_retry;
    map_page(SPARE + 3 * PAGE, page, PRESENT | USER);
    run_in_chosen_ring(touch_pages);
    for (u32 i = 0; i < 4; i++)
        report_nth("bits", i, *page_entry(root_table, SPARE + i * PAGE, 1) & (ACCESSED | DIRTY));
}
