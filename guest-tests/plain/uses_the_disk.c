/* Saves its probed code to sector 0 of the disk, and loads sector 1 over it. */
#include "guest.h"
#include "target.h"

#define SECTOR 512
#define REGISTER(offset) (*(volatile u32 *)(0xfe000000ul + (offset)))
enum { READ, WRITE };
enum { NEXT = 1, WRITABLE = 2 };

extern u8 target[SECTOR];
IN_WRITABLE_TEXT(FUNCTION(target, "mov $1, %eax; ret") ".fill 506");

static volatile struct { u64 addr; u32 length; u16 flags, next; } descriptors[4] PAGE_ALIGNED;
static volatile struct { u16 flags, index, ring[4]; } available;
static volatile struct { u16 flags, index; u32 ring[8]; } used;

static void describe(u16 index, const volatile void *buffer, u32 length, u16 flags)
{
    descriptors[index] = (typeof(descriptors[0])){ (u64)buffer, length, flags, index + 1 };
}

static u8 transfer(u64 kind, u64 sector)
{
    static volatile u64 header[2];
    static volatile u8 status;
    header[0] = kind, header[1] = sector, status = 0xff;
    describe(0, header, sizeof header, NEXT);
    describe(1, target, SECTOR, NEXT | (kind == READ ? WRITABLE : 0));
    describe(2, &status, 1, WRITABLE);
    available.index++;
    REGISTER(0x50) = 0;
    while (used.index != available.index) {}
    return status;
}

void entry(void)
{
    REGISTER(0x38) = COUNT(descriptors);
    REGISTER(0x80) = (u64)descriptors;
    REGISTER(0x90) = (u64)&available;
    REGISTER(0xa0) = (u64)&used;
    REGISTER(0x44) = 1;
    REGISTER(0x70) = 15;

    CHECK(run_target() == 1);
    report("saving", transfer(WRITE, 0));
    CHECK(transfer(READ, 1) == 0);
    report("loaded", run_target());
    exit(0);
}
