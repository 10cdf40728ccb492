/* Has a function of 100,000 instructions, and runs the last hundred. */
#include "guest.h"

u64 field_tail(u64);
IN_TEXT(FUNCTION(field, ".rept " EXPANDED(SCALED(100000)) " - 100; inc %rdi; .endr")
        FUNCTION(field_tail, ".rept 98; inc %rdi; .endr; mov %rdi, %rax; ret"));

void entry(void)
{
    CHECK(field_tail(2) == 100);
    exit(0);
}
