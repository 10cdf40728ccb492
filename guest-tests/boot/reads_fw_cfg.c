/* Prints the fw_cfg keys that bare-metal test suites read. */
#include "guest.h"

static u64 read_key(u16 key, u32 length)
{
    u64 value = 0;
    out16(0x510, key);
    for (u32 i = 0; i < length; i++)
        value |= (u64)in8(0x511) << 8 * i;
    return value;
}

void boot_main(void)
{
    u64 signature = read_key(0, 4);
    CHECK(memcmp(&signature, "QEMU", 4) == 0);
    report("ram", read_key(3, 8));
    report("cpus", read_key(5, 2));
    report("max_cpus", read_key(15, 2));
}
