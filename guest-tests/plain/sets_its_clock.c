/* For ring 0: sets its TSC back to 0, and calls `bump` with 1 to 20, some 20,000 cycles apart. */
#include "guest.h"

#define MSR_TSC 0x10

void entry(void)
{
    asm volatile("wrmsr" : : "c"(MSR_TSC), "a"(0), "d"(0));
    for (u64 step = 1; step <= 20; step++) {
        bump(0, step);
        for (u64 start = __builtin_ia32_rdtsc(); __builtin_ia32_rdtsc() - start < 20000;)
            ;
    }
    exit(0);
}
