/* Writes two sectors to a PC's IDE disk with one `rep outs` each, from a buffer that crosses a page. */
#include "guest.h"

#define IDE 0x1f0

static u8 pages[2 * PAGE] PAGE_ALIGNED;

PROBED void entry(void)
{
    u8 *buffer = pages + PAGE - 301, *next = buffer;
    for (u32 index = 0; index < 1024; index++)
        buffer[index] = index % 251;
    const u8 registers[] = { 2, 0, 0, 0, 0xe0, 0x30 };
    for (u32 index = 0; index < COUNT(registers); index++)
        out8(IDE + 2 + index, registers[index]);
    size_t longs = 128, words = 256;
    asm volatile("rep outsl" : "+S"(next), "+c"(longs) : "d"(IDE) : "memory");
    asm volatile(SITE(second_sector) "rep outsw" : "+S"(next), "+c"(words) : "d"(IDE) : "memory");
    CHECK(next == buffer + 1024 && longs == 0 && words == 0 && (in8(IDE + 7) & 0x89) == 0);
    exit(0);
}
