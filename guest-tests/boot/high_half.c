/* Is linked at -2 GiB and turns paging on itself. */
#include "guest.h"

u64 answer = 40;

void boot_main(void)
{
    answer = bump(answer, 2);
    report("answer", answer);
}
