/* Shows a string through an address that needs five levels of page tables. */
#include "guest.h"

PROBED void show(const char *text) { asm volatile("" : : "r"(text) : "memory"); }

void boot_main(void)
{
    u64 cr4;
    asm("mov %%cr4, %0" : "=r"(cr4));
    if (!(cr4 >> 12 & 1))
        skip("the CPU has no 5-level paging");
    const char *text = (char *)((u64) "abcdefg" + (1ul << 48));
    CHECK(memcmp(text, "abcdefg", 8) == 0);
    show(text);
}
