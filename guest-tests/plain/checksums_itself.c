/* Calls `bump` and then prints what it reads as that function's code. */
#include "guest.h"

void entry(void)
{
    for (int step = 1; step <= 3; step++)
        CHECK(bump(10, step) == 10u + step);
    report("code", *(volatile u32 *)bump);
    exit(0);
}
