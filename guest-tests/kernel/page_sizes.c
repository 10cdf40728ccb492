/* Shows the same bytes through pages of each size, and passes pointers at the edges of mappings. */
#include "kernel.h"

#define GIB (1ul << 30)

static char pages[3][PAGE] PAGE_ALIGNED;

PROBED void show(const char *text) { asm volatile("" : : "r"(text) : "memory"); }

static void show_checked(u64 address)
{
    CHECK(memcmp((char *)address, "abcdefg", 8) == 0);
    show((char *)address);
}

static bool has_gigabyte_pages(void)
{
    u32 leaf = 0x80000001, features;
    asm("cpuid" : "+a"(leaf), "=d"(features) : : "rbx", "rcx");
    return features >> 26 & 1;
}

/* A string that ends with its mapping, and then a null pointer. */
static void show_edges(void)
{
    static u64 root[512] PAGE_ALIGNED;
    for (u64 address = 0x100000; address < 0x200000; address += PAGE)
        *page_entry(root, address, 1) = address | OPEN;
    u64 *entry = page_entry(root, SPARE, 1);
    *entry = (u64)pages[2] | OPEN;
    memcpy(pages[2] + PAGE - 3, "ab", 3);
    load_root(root);

    show((char *)SPARE + PAGE - 3);
    CHECK(!(*entry & ACCESSED)); /* a capture leaves no trace */
    show(NULL);
}

void kernel_main(void)
{
    char *text = memcpy(pages[1] + 0x123, "abcdefg", 8);
    switch (read_byte()) {
    case 'k':
        map_page(SPARE, pages[1], OPEN);
        show_checked(SPARE + 0x123);
        break;
    case 'm':
        *page_entry(root_table, SPARE, 2) = OPEN | LARGE;
        show_checked(SPARE + (u64)text);
        break;
    case 'g':
        if (!has_gigabyte_pages())
            skip("the CPU has no 1 GiB pages");
        *page_entry(root_table, SPARE + GIB, 3) = OPEN | LARGE;
        show_checked(SPARE + GIB + (u64)text);
        break;
    case 'x': /* across two pages that are not neighbours in RAM */
        memcpy(pages[2] + PAGE - 3, "abc", 3);
        memcpy(pages[0], "defg", 5);
        map_page(SPARE, pages[2], OPEN);
        map_page(SPARE + PAGE, pages[0], OPEN);
        show_checked(SPARE + PAGE - 3);
        break;
    case 'e':
        show_edges();
        break;
    }
}
