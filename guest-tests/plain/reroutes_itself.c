/* Counts in a variable beside its code, and then puts a jump in the midst of a long run of instructions. */
#include "guest.h"

u32 count_up(u32 *counter);
extern u8 midway[];
extern u32 beside;
IN_WRITABLE_TEXT(FUNCTION(count_up, "incl (%rdi); xor %eax, %eax; nop; .rept 16; inc %eax; .endr\n" SITE(midway)
                          ".rept 32; inc %eax; .endr; ret; .fill 4, 1, 0xcc") ".balign 256\n" SITE(beside) ".long 0");

void entry(void)
{
    for (int round = 0; round < 3; round++)
        CHECK(count_up(&beside) == 48);
    /* jmp over four of the increments, which are two bytes each. */
    *(volatile u16 *)midway = 0x08eb;
    for (int round = 0; round < 3; round++)
        CHECK(count_up(&beside) == 43);
    exit(beside != 6);
}
