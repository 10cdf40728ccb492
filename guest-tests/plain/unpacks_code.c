/*
 * Unpacks a function to `unpacked`, inside the image, and to OUTSIDE it. Each byte is stored as its
 * difference from the one before, which the unpacker reads back, so a patch that came too early would spread.
 */
#include "guest.h"

#define OUTSIDE 0x800000

/* lea 7(%rdi), %rax; ret */
static const u8 code[] = {0x48, 0x8d, 0x47, 0x07, 0xc3};
static const volatile u8 packed[] = {0x48, 0x45, 0xba, 0xc0, 0xbc};

extern u8 unpacked[];
IN_WRITABLE_TEXT(FUNCTION(unpacked, ".skip 5, 0x90"));

static void unpack(volatile u8 *to)
{
    for (size_t i = 0; i < sizeof packed; i++)
        to[i] = packed[i] + (i ? to[i - 1] : 0);
    CHECK(memcmp((u8 *)to, code, sizeof code) == 0);
}

PROBED void code_is_ready(void) { asm volatile("nop"); }

void entry(void)
{
    u8 *place = read_byte() == 'o' ? (u8 *)OUTSIDE : unpacked;
    unpack(place);
    code_is_ready();
    for (u64 argument = 1; argument <= 3; argument++)
        CHECK(((u64 (*)(u64))place)(argument) == argument + 7);
    exit(0);
}
