/* Saves its probed code to sector 0 of a PC's disk by DMA, on virtio or else on IDE, and loads sector 1 over it. */
#include "guest.h"
#include "target.h"

#define SECTOR 512
#define IDE 0x1f0
enum { READ, WRITE };

extern u8 target[SECTOR];
IN_WRITABLE_TEXT(FUNCTION(target, "mov $1, %eax; ret") ".fill 506");

/* The ports in a base address register of the function with this `id`, or 0. */
static u16 find_ports(u32 id, u32 bar)
{
    for (u32 address = 1u << 31; address < (1u << 31) + 0x10000; address += 0x100) {
        out32(0xcf8, address);
        if (in32(0xcfc) == id) {
            out32(0xcf8, address + 0x10 + 4 * bar);
            return in32(0xcfc) & ~3;
        }
    }
    return 0;
}

static bool by_bus_master(u16 ports, u32 kind, u8 sector)
{
    static volatile u32 region[2];
    region[0] = (uintptr_t)target, region[1] = 1u << 31 | SECTOR;
    out32(ports + 4, (uintptr_t)region);
    const u8 registers[] = { 1, sector, 0, 0, 0xe0, kind == READ ? 0xc8 : 0xca };
    for (u32 i = 0; i < COUNT(registers); i++)
        out8(IDE + 2 + i, registers[i]);
    out8(ports, kind == READ ? 9 : 1);
    while (in8(ports + 2) & 1) {}
    out8(ports, 0);
    return (in8(IDE + 7) & 0x89) == 0;
}

/* The legacy layout, for 128 entries. */
static volatile struct {
    struct { u64 addr; u32 length; u16 flags, next; } descriptors[128];
    struct { u16 flags, index, ring[128]; } available;
    struct { u16 flags, index; u32 ring[256]; } used PAGE_ALIGNED;
} queue;

static bool by_virtio(u16 ports, u32 kind, u8 sector)
{
    static volatile u64 header[2];
    static volatile u8 status;
    header[0] = kind, header[1] = sector, status = 0xff;
    queue.descriptors[0] = (typeof(queue.descriptors[0])){ (u64)header, sizeof header, 1, 1 };
    queue.descriptors[1] = (typeof(queue.descriptors[0])){ (u64)target, SECTOR, kind == READ ? 3 : 1, 2 };
    queue.descriptors[2] = (typeof(queue.descriptors[0])){ (u64)&status, 1, 2, 0 };
    queue.available.index++;
    out16(ports + 0x10, 0);
    while (queue.used.index != queue.available.index) {}
    return status == 0;
}

void entry(void)
{
    u16 virtio = find_ports(0x10011af4, 0), ports = virtio ?: find_ports(0x70108086, 4);
    bool (*transfer)(u16, u32, u8) = virtio ? by_virtio : by_bus_master;
    report("virtio", virtio != 0);
    if (virtio) {
        out32(ports + 8, (uintptr_t)&queue / PAGE);
        out8(ports + 0x12, 7);
    }
    CHECK(run_target() == 1);
    CHECK(transfer(ports, WRITE, 0) && transfer(ports, READ, 1));
    report("loaded", run_target());
    CHECK(transfer(ports, READ, 0));
    report("restored", run_target());
    exit(0);
}
