/* Measures how far the local APIC's timer counts within a span of the ACPI timer. */
#include "guest.h"

static u32 acpi_time(void)
{
    u32 value;
    asm volatile("in %1, %0" : "=a"(value) : "d"((u16)0x608));
    return value;
}

void boot_main(void)
{
    volatile u32 *apic = (u32 *)0xfee00000;
    enum { SPURIOUS = 0xf0 / 4, INITIAL = 0x380 / 4, CURRENT = 0x390 / 4, DIVIDER = 0x3e0 / 4, BY_ONE = 11 };
    apic[SPURIOUS] = 0x1ff;
    apic[DIVIDER] = BY_ONE;
    apic[INITIAL] = ~0u;
    u32 before = acpi_time(), first = apic[CURRENT], start = acpi_time(), inner;
    while ((inner = (acpi_time() - start) & 0xffffff) < 30000)
        ;
    u32 counts = first - apic[CURRENT], outer = (acpi_time() - before) & 0xffffff;
    report("inner", inner);
    report("counts", counts);
    report("outer", outer);
}
