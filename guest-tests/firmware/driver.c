/* A driver, which the application has the firmware load. */
#include "efi.h"

static volatile uint64_t polls;

EXPORTED EFIAPI void poll_device(uint64_t step) { polls += step; }

Status efi_main(void *image, System *system)
{
    (void)image;
    for (uint64_t step = 1; step <= 4; step++)
        poll_device(step);
    report(system, "polls", polls);
    report(system, "poll_device", (uint64_t)poll_device);
    return 0;
}
