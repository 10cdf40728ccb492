/* Runs, once each, instructions that KVM or the VMM has to finish. */
#include "kernel.h"

#define SCRATCH_PORT (SERIAL + 7)
#define APIC_VERSION 0xfee00030ul

PROBED void kernel_main(void)
{
    u64 value = 0, vendor;
    asm volatile(SITE(identify) "cpuid" : "+a"(value), "=b"(vendor) : : "rcx", "rdx");
    report("vendor", vendor);

    asm volatile(SITE(port_out) "out %%al, %%dx" : : "a"(0x5a), "d"(SCRATCH_PORT));
    asm volatile(SITE(port_in) "in %%dx, %%al" : "=a"(value) : "a"(0), "d"(SCRATCH_PORT));
    CHECK(value == 0x5a);

    const char *text = "once\n";
    u64 length = 5;
    asm volatile(SITE(string_out) "rep outsb" : "+S"(text), "+c"(length) : "d"(SERIAL) : "memory");

    static u64 other_root[512] PAGE_ALIGNED;
    map_kernel(other_root);
    asm volatile(SITE(write_cr3) "mov %0, %%cr3" : : "r"(other_root) : "memory");
    asm volatile(SITE(read_cr3) "mov %%cr3, %0" : "=a"(value));
    report("cr3", value);

    asm volatile(SITE(msr_write) "wrmsr" : : "c"(MSR_FS_BASE), "a"(0x12345000), "d"(0));
    asm volatile(SITE(msr_read) "rdmsr" : "=a"(value) : "c"(MSR_FS_BASE) : "rdx");
    CHECK(value == 0x12345000);

    asm volatile(SITE(mmio_write) "movl $1, (%0)" : : "r"(UNCLAIMED_MMIO));
    asm volatile(SITE(mmio_read) "mov (%1), %%eax" : "=a"(value) : "r"(UNCLAIMED_MMIO));
    CHECK(value == 0xffffffff);

    asm volatile(SITE(apic_read) "mov (%1), %%eax" : "=a"(value) : "r"(APIC_VERSION));
    report("apic_version", value);
}
