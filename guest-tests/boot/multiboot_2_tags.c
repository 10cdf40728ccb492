/* Prints the tags that a Multiboot 2 loader gave it, and paints a pixel. */
#include "guest.h"

#define POINTER(address) ((void *)(uintptr_t)(address))
enum { END, CMDLINE, MODULE = 3, MEMORY_SIZES, MEMORY_MAP = 6, FRAME_BUFFER = 8, SECTIONS, OLD_ACPI = 14, NEW_ACPI };

struct tag {
    u32 type, size;
    union {
        char text[1];
        struct { u32 start, end; char text[1]; } module;
        struct { u32 lower_kib, upper_kib; } memory;
        struct { u32 entry_size, version; } map;
        struct { u64 start; u32 pitch, width, height; u8 depth, type, reserved[2], red, red_size, green; } screen;
        struct { u32 count, entry_size, names; } sections;
    };
};

/* Where in a section's header its address is. Its name comes first. */
#define SECTION_ADDRESS (8 + sizeof(long))

static void print_line(const char *label, const char *text)
{
    print(label);
    print(text);
    print("\n");
}

static u64 usable_memory(const struct tag *tag)
{
    u64 usable = 0;
    for (u32 offset = 16; offset < tag->size; offset += tag->map.entry_size) {
        const u64 *region = (const void *)tag + offset;
        usable += (u32)region[2] == 1 ? region[1] : 0;
    }
    return usable;
}

static void print_sections(const struct tag *tag)
{
    const u8 *headers = (const u8 *)tag + 20;
    const char *names = POINTER(*(u32 *)(headers + tag->sections.names * tag->sections.entry_size + SECTION_ADDRESS));
    for (u32 i = 1; i < tag->sections.count; i++)
        print_line("section: ", names + *(u32 *)(headers + i * tag->sections.entry_size));
}

static void paint(const struct tag *tag)
{
    CHECK(tag->screen.type == 1 && tag->screen.depth == 32 && tag->screen.red_size == 8);
    report("width", tag->screen.width);
    report("height", tag->screen.height);
    /* The 64-bit build has not mapped it. */
    volatile u32 *second_line = POINTER(tag->screen.start + tag->screen.pitch);
    if (sizeof(long) == 4)
        second_line[2] = 0xff << tag->screen.red | 0x80 << tag->screen.green;
}

static void check_acpi(const struct tag *tag)
{
    const u8 *root = (const u8 *)tag + 8;
    u8 sum = 0;
    for (u32 i = 8; i < tag->size; i++)
        sum += root[i - 8];
    CHECK(sum == 0 && memcmp(root, "RSD PTR ", 8) == 0 && memcmp(POINTER(*(u32 *)(root + 16)), "RSDT", 4) == 0);
    report_nth("acpi", tag->type, tag->size - 8);
}

PROBED void visit(const struct tag *tag, u32 type)
{
    if (type == CMDLINE) {
        print_line("cmdline: ", tag->text);
    } else if (type == MODULE) {
        CHECK(tag->module.start % PAGE == 0);
        print_line("module: ", tag->module.text);
        print_bytes(POINTER(tag->module.start), tag->module.end - tag->module.start);
    } else if (type == MEMORY_SIZES) {
        report("upper_kib", tag->memory.upper_kib);
    } else if (type == MEMORY_MAP) {
        report("usable", usable_memory(tag));
    } else if (type == FRAME_BUFFER) {
        paint(tag);
    } else if (type == SECTIONS) {
        print_sections(tag);
    } else if (type == OLD_ACPI || type == NEW_ACPI) {
        check_acpi(tag);
    }
}

void boot_main(u32 magic, const u32 *info)
{
    CHECK(magic == 0x36d76289 && (uintptr_t)info % 8 == 0);
    const struct tag *tag = (const void *)(info + 2);
    u32 count = 0;
    for (; tag->type != END; tag = (const void *)tag + (tag->size + 7) / 8 * 8) {
        report_nth("type", count++, tag->type);
        visit(tag, tag->type);
    }
    CHECK((const u8 *)tag + 8 == (const u8 *)info + info[0]);
    report("tags", count);
}
