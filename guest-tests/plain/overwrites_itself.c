/* Replaces the instruction at `target` in several ways, and runs it after each. */
#include "guest.h"
#include "target.h"

extern volatile u8 target[8];
IN_WRITABLE_TEXT(FUNCTION(target, "mov $1, %eax; ret; nop; nop"));

void entry(void)
{
    CHECK(run_target() == 1);

    target[1] = 2; /* the operand alone */
    CHECK(run_target() == 2);

    target[0] = 0x05; /* the opcode alone: add $2, %eax */
    CHECK(run_target() == 102);

    *(volatile u64 *)target = 0x9090909090c3c8ff; /* a shorter one: dec %eax */
    CHECK(run_target() == 99);

    memcpy((u8 *)target, "\x69\xc0\x03\x00\x00\x00\xc3", 7); /* a longer one: imul $3, %eax */
    CHECK(run_target() == 300);
    exit(0);
}
