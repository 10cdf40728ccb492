/* Shows a string at a high address, through the 32-bit paging mode that a byte of serial input chooses. */
#include "tables.h"

#define HIGH 0xc0000000
#define SMALL_PAGE 0x03
#define LARGE_PAGE 0x83
#define CR4_PSE 0x10
#define CR4_PAE 0x20

static const char text[8] __attribute__((aligned(8))) = "abcdefg";

__attribute__((regparm(1))) PROBED void show(const char *shown) { asm volatile("" : : "r"(shown) : "memory"); }

static void use_two_levels(bool large)
{
    static u32 directory[1024] PAGE_ALIGNED, table[1024] PAGE_ALIGNED;
    directory[0] = LARGE_PAGE;
    directory[HIGH >> 22] = large ? LARGE_PAGE : (u32)table | SMALL_PAGE;
    table[(u32)text / PAGE] = ((u32)text & -PAGE) | SMALL_PAGE;
    enable_paging(directory, CR4_PSE);
}

static void use_pae(bool large)
{
    static u64 low[512] PAGE_ALIGNED, high[512] PAGE_ALIGNED, table[512] PAGE_ALIGNED;
    static u64 roots[8] PAGE_ALIGNED;
    u64 *root = roots + 4; /* it need not start a page */
    root[0] = (u32)low | 1;
    root[HIGH >> 30] = (u32)high | 1;
    low[0] = LARGE_PAGE;
    high[0] = large ? LARGE_PAGE : (u32)table | SMALL_PAGE;
    table[(u32)text / PAGE] = ((u32)text & -PAGE) | SMALL_PAGE;
    enable_paging(root, CR4_PAE);
}

void boot_main(void)
{
    u8 mode = read_byte();
    if (mode == 'p' || mode == 'P')
        use_pae(mode == 'P');
    else
        use_two_levels(mode == 'T');
    const char *shown = (char *)((u32)text + HIGH);
    CHECK(memcmp(shown, text, sizeof text) == 0);
    show(shown);
}
