/* A kernel for boot loaders: it has a Multiboot 2 header beside the runtime's Multiboot one. */
#include "../../images/markers/guestflow.h"
#include "guest.h"

GUESTFLOW_JUMP_SPACE(32, 32);

asm(".pushsection .multiboot, \"a\"\n"
    ".balign 8\n"
    ".long 0xe85250d6, 0, 24, -(0xe85250d6 + 24)\n"
    ".long 0, 8\n"
    ".popsection");

static char heap[1 << 16];
static size_t used;
static u32 allocations;

PROBED void *kmalloc(size_t size)
{
    allocations++;
    used += size;
    return heap + used - size;
}

void boot_main(u32 magic)
{
    print("\n");
    report("magic", magic);
    for (u32 index = 0; index < 20; index++)
        report_nth("block", index, (size_t)kmalloc(8 * (index + 1)));
    report("allocations", allocations);
}
