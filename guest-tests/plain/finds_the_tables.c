/* For ring 0: writes to the table of guestflow's that a byte of serial input names. */
#include "guest.h"

PROBED void entry(void)
{
    struct __attribute__((packed)) {
        u16 limit;
        u64 base;
    } table;
    u8 choice = read_byte();
    if (choice == 'p') {
        /* Makes the low addresses appear again 512 GiB higher. */
        volatile u64 *root;
        asm volatile("mov %%cr3, %0" : "=r"(root));
        root[1] = root[0];
        CHECK(*(volatile u8 *)((1ul << 39) + (u64)entry) == *(u8 *)entry);
        exit(0);
    } else if (choice == 'i')
        asm volatile("sidt %0" : "=m"(table));
    else
        asm volatile("sgdt %0" : "=m"(table));
    report("table", table.base);
    u64 from = UNCLAIMED_MMIO, to = table.base;
    if (choice == 'e') /* KVM has to emulate an access to a device. */
        asm volatile(SITE(copy) "movsb" : "+D"(to), "+S"(from) : : "memory");
    asm volatile(SITE(store) "movq $0, (%0)" : : "r"(table.base) : "memory");
    exit(0);
}
