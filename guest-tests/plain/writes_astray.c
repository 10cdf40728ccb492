/*
 * Calls `bump` with 1 to 100, makes one stray write, and goes on to 200. Serial input gives the kind of write, the byte to
 * write, and then the address and the length, in 8 bytes each.
 */
#include "guest.h"

static u64 read_word(void)
{
    u64 word = 0;
    for (int shift = 0; shift < 64; shift += 8)
        word |= (u64)read_byte() << shift;
    return word;
}

PROBED void count_me(u64 step) { asm volatile("nopl 0x100(%0)" : : "r"(step)); }

PROBED void entry(void)
{
    u8 kind = read_byte(), byte = read_byte();
    u64 address = read_word(), length = read_word();
    for (u64 step = 1; step <= 200; step++) {
        bump(0, step);
        count_me(step);
        if (step != 100)
            continue;
        if (kind == 'f')
            asm volatile(SITE(fill) "rep stosb" : "+D"(address), "+c"(length) : "a"(byte) : "memory");
        else
            asm volatile(SITE(store) "mov %1, (%0)" : : "r"(address), "q"(byte) : "memory");
    }
    exit(0);
}
