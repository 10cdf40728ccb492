/* An EFI application. It starts the driver, whose file it holds. */
#include "efi.h"

asm(".data\n"
    "driver_file: .incbin \"driver.efi\"\n"
    "driver_end:\n"
    ".text");
extern const char driver_file[] __attribute__((visibility("hidden"))), driver_end[] __attribute__((visibility("hidden")));

static volatile uint64_t total, first = 1;

/* Four arguments come in registers, and two above the space that the caller leaves for those. */
EXPORTED EFIAPI uint64_t weigh(uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f)
{
    return total += a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f;
}

Status efi_main(void *image, System *system)
{
    void *driver;
    for (uint64_t n = first; n < first + 3; n++)
        weigh(n, 10 * n, 100 * n, 1000 * n, 10000 * n, 100000 * n);
    report(system, "started", 1);
    report(system, "total", total);
    report(system, "weigh", (uint64_t)weigh);
    return system->boot->load_image(0, image, 0, driver_file, driver_end - driver_file, &driver)
        || system->boot->start_image(driver, 0, 0);
}
