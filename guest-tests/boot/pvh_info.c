/* Prints what a PVH loader told it. */
#include "guest.h"

struct module {
    const char *start;
    u64 size;
    const char *cmdline;
    u64 reserved;
};

struct region {
    u64 start, length;
    u32 type, reserved;
};

struct info {
    u32 magic, version, flags, module_count;
    const struct module *modules;
    const char *cmdline, *rsdp;
    const struct region *map;
    u32 map_length;
};

void boot_main(u32 eax __attribute__((unused)), const struct info *info)
{
    CHECK(info->magic == 0x336ec578 && info->version >= 1);
    CHECK(memcmp(info->rsdp, "RSD PTR ", 8) == 0);
    print("cmdline: ");
    print(info->cmdline);
    print("\n");
    for (u32 i = 0; i < info->module_count; i++)
        print_bytes(info->modules[i].start, info->modules[i].size);

    u64 usable = 0;
    for (u32 i = 0; i < info->map_length; i++)
        usable += info->map[i].type == 1 ? info->map[i].length : 0;
    report("usable", usable);
    CHECK(bump(40, 2) == 42);
}
