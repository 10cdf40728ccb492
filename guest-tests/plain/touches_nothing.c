/* Uses a port and an address that no device claims. */
#include "guest.h"

void entry(void)
{
    volatile u32 *nothing = (u32 *)(UNCLAIMED_MMIO + 0x120);
    out8(0x5678, 0);
    *nothing = 0;
    report("port", in8(0x5678));
    report("memory", *nothing);
    exit(0);
}
