/* Causes each kind of event at a named instruction, and moves its handlers and its entry for system calls on the way. */
#include "kernel.h"

#define MSR_PAT 0x277
#define MSR_LSTAR 0xc0000082
#define MSR_UNKNOWN 0x12345678
#define SCRATCH (SERIAL + 7)

static u64 moved_idt[VECTORS][2] PAGE_ALIGNED;
extern char system_call_entry[], second_entry[], skips_two[];
IN_TEXT(FUNCTION(second_entry, "inc %rdi; jmp system_call_entry") FUNCTION(skips_two, "addq $2, (%rsp); iretq"));

static void skip_two(struct frame *frame) { frame->rip += 2; }
static void map_it(struct frame *frame) { (void)frame, map_page(SPARE, moved_idt, OPEN); }
static u64 doubled(u64 number) { return 2 * number; }

PROBED static void access_devices(void)
{
    u8 byte = 0x5a;
    u32 word = 0xfeedf00d, count = 3;
    const char *items = "abc";
    asm volatile(SITE(first_out) "out %0, %1\n" SITE(second_out) "out %0, %1\n" SITE(reads_port) "in %1, %0" : "+a"(byte) : "d"((u16)SCRATCH));
    asm volatile(SITE(sends) "rep outsb" : "+S"(items), "+c"(count) : "d"((u16)SCRATCH));
    asm volatile(SITE(writes_mmio) "mov %0, (%1)\n" SITE(reads_mmio) "mov 4(%1), %0" : "+r"(word) : "r"(UNCLAIMED_MMIO));
}

PROBED static void access_msrs(void)
{
    u32 low, high;
    asm volatile(SITE(writes_base) "wrmsr" : : "c"(MSR_GS_BASE), "a"(0x1234), "d"(5));
    asm volatile(SITE(reads_pat) "rdmsr" : "=a"(low), "=d"(high) : "c"(MSR_PAT));
    report("pat", (u64)high << 32 | low);
    handlers[PROTECTION] = skip_two;
    asm volatile(SITE(reads_nothing) "rdmsr" : "=a"(low), "=d"(high) : "c"(MSR_UNKNOWN) : "memory");
}

PROBED static void fault(void)
{
    asm volatile(SITE(undefined) "ud2" : : : "memory");
}

PROBED static void touch(void)
{
    asm volatile(SITE(touches) "mov (%0), %%eax" : : "r"(SPARE + 8) : "rax", "memory");
}

static void move_idt(void)
{
    struct __attribute__((packed)) { u16 limit; void *base; } table;
    asm volatile("sidt %0" : "=m"(table));
    memcpy(moved_idt, table.base, sizeof moved_idt);
    table.base = moved_idt;
    asm volatile("lidt %0" : : "m"(table) : "memory");
    u64 handler = (u64)skips_two;
    moved_idt[INVALID_OPCODE][0] = handler >> 16 << 48 | 0x8eul << 40 | KERNEL_CODE << 16 | (handler & 0xffff);
}

static u64 results;

PROBED static void call_the_kernel(void)
{
    u64 number = 39, argument = 100;
    asm volatile(SITE(calls) "syscall" : "+a"(number), "+D"(argument) : : "rcx", "rdx", "rsi", "r8", "r9", "r10", "r11", "memory");
    results = results << 16 | number;
}

void kernel_main(void)
{
    access_devices();
    access_msrs();
    handle_system_calls(doubled);
    run_in_ring3(call_the_kernel);
    write_msr(MSR_LSTAR, (u64)second_entry);
    run_in_ring3(call_the_kernel);
    report("results", results);

    handlers[INVALID_OPCODE] = skip_two;
    handlers[PAGE_FAULT] = map_it;
    fault();
    touch();
    move_idt();
    fault();
    print("first\r\nno \x1b[2Jend");
}
