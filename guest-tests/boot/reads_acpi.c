/* Finds the ACPI tables as a kernel would, counts the CPUs in them, and powers off. */
#include "guest.h"

#define HEADER 36

static u32 u32_at(const u8 *bytes) { return *(const u32 *)bytes; }
static const u8 *pointer_at(const u8 *bytes) { return (const u8 *)u32_at(bytes); }
static u32 length_of(const u8 *table) { return u32_at(table + 4); }

static void check_sum(const u8 *bytes, u32 length)
{
    u8 sum = 0;
    while (length--)
        sum += *bytes++;
    CHECK(sum == 0);
}

static const u8 *find(const u8 *from, const u8 *to, u32 step, const char *text, u32 length)
{
    while (memcmp(from, text, length) != 0)
        CHECK((from += step) < to);
    return from;
}

static const u8 *table_in(const u8 *root, u32 entry_size, const char *signature)
{
    check_sum(root, length_of(root));
    for (u32 offset = HEADER;; offset += entry_size) {
        CHECK(offset < length_of(root));
        const u8 *table = pointer_at(root + offset);
        check_sum(table, length_of(table));
        if (memcmp(table, signature, 4) == 0)
            return table;
    }
}

static void count_processors(const u8 *madt)
{
    u32 cpus = 0, io_apics = 0;
    for (const u8 *entry = madt + HEADER + 8; entry < madt + length_of(madt); entry += entry[1]) {
        cpus += entry[0] == 0 && entry[4] & 1;
        io_apics += entry[0] == 1;
    }
    report("local_apic", u32_at(madt + HEADER));
    report("cpus", cpus);
    report("io_apics", io_apics);
}

static void power_off(const u8 *fadt)
{
    const u8 *dsdt = pointer_at(fadt + 40) ?: pointer_at(fadt + 140);
    check_sum(dsdt, length_of(dsdt));
    /* After the name come the package's opcode, length and count, and then a constant or a prefixed byte. */
    const u8 *first = find(dsdt, dsdt + length_of(dsdt), 1, "_S5_", 4) + 7;
    u16 sleep_type = first[0] == 0x0a ? first[1] : first[0], sleep_enable = 1 << 13;
    out16(u32_at(fadt + 64), sleep_type << 10 | sleep_enable);
    for (;;)
        asm volatile("pause");
}

void boot_main(void)
{
    const u8 *rsdp = find((u8 *)0xe0000, (u8 *)0x100000, 16, "RSD PTR ", 8);
    check_sum(rsdp, 20);
    const u8 *root = pointer_at(rsdp + 16);
    if (rsdp[15] >= 2) {
        check_sum(rsdp, 36);
        CHECK(table_in(pointer_at(rsdp + 24), 8, "FACP") == table_in(root, 4, "FACP"));
    }
    count_processors(table_in(root, 4, "APIC"));
    power_off(table_in(root, 4, "FACP"));
}
