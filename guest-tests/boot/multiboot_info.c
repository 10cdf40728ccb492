/* Prints what a Multiboot loader told it. */
#include "guest.h"

#define POINTER(address) ((const void *)(uintptr_t)(address))

struct info {
    u32 flags, lower_kib, upper_kib, boot_device, cmdline, module_count, modules, symbols[4], map_length, map;
};

struct module {
    u32 start, end, cmdline, reserved;
};

struct __attribute__((packed)) region {
    u32 size;
    u64 start, length;
    u32 type;
};

static void print_line(const char *label, u32 text)
{
    print(label);
    print(POINTER(text));
    print("\n");
}

void boot_main(u32 magic, const struct info *info)
{
    const u32 memory_cmdline_modules_and_map = 0x4d;
    CHECK(magic == 0x2badb002);
    CHECK((info->flags & memory_cmdline_modules_and_map) == memory_cmdline_modules_and_map);
    report("upper_kib", info->upper_kib);
    print_line("cmdline: ", info->cmdline);

    const struct module *modules = POINTER(info->modules);
    for (u32 i = 0; i < info->module_count; i++) {
        CHECK(modules[i].start % PAGE == 0);
        print_line("module: ", modules[i].cmdline);
        print_bytes(POINTER(modules[i].start), modules[i].end - modules[i].start);
    }

    u64 usable = 0;
    for (u32 offset = 0; offset < info->map_length;) {
        const struct region *region = POINTER(info->map + offset);
        usable += region->type == 1 ? region->length : 0;
        offset += region->size + 4;
    }
    report("usable", usable);
    CHECK(bump(40, 2) == 42);
}
