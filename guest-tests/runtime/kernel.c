#include "kernel.h"

#define APIC 0xfee00000ul
enum apic_register {
    END_OF_INTERRUPT = 0xb0,
    SPURIOUS_VECTOR = 0xf0,
    COMMAND = 0x300,
    TIMER_VECTOR = 0x320,
    TIMER_COUNT = 0x380,
    TIMER_DIVISOR = 0x3e0,
};

#define MSR_EFER 0xc0000080
#define MSR_STAR 0xc0000081
#define MSR_LSTAR 0xc0000082
#define MSR_FMASK 0xc0000084

extern char vector_stubs[], interrupt_stack_top[], ring3_end[], system_call_entry[];
_Noreturn void leave_ring3(void);

struct __attribute__((packed)) table_pointer {
    u16 limit;
    const void *base;
};

void (*handlers[VECTORS])(struct frame *);
void (*on_tick)(struct frame *);
u64 (*system_call_handler)(u64);
volatile u64 ticks;
u64 root_table[512] PAGE_ALIGNED;
static volatile bool timer_running;

static void load_gdt(void)
{
    static struct __attribute__((packed, aligned(128))) {
        u32 reserved;
        void *ring0_stack;
        u8 unused[90];
        u16 port_bitmap;
    } tss = {.ring0_stack = interrupt_stack_top, .port_bitmap = sizeof tss};
    static u64 gdt[7] = {0, 0x00af9b000000ffff, 0x00cf93000000ffff, 0x00cff3000000ffff, 0x00affb000000ffff};

    gdt[TSS_SELECTOR / 8] = 0x89ul << 40 | (u64)&tss << 16 | 103;
    struct table_pointer pointer = {sizeof gdt - 1, gdt};
    asm volatile("lgdt %0" : : "m"(pointer) : "memory");
    asm volatile("push %0; push $1f; lretq; 1:" : : "i"(KERNEL_CODE));
    asm volatile("mov %0, %%ss" : : "r"(KERNEL_DATA));
    asm volatile("mov %0, %%ds; mov %0, %%es" : : "r"(USER_DATA));
    asm volatile("mov %0, %%fs; mov %0, %%gs" : : "r"(0));
    asm volatile("ltr %w0" : : "r"(TSS_SELECTOR));
}

static void load_idt(void)
{
    static u64 idt[VECTORS][2];
    for (u64 vector = 0; vector < VECTORS; vector++) {
        u64 stub = (u64)vector_stubs + vector * STUB_SIZE;
        u64 type = vector == BREAKPOINT ? 0xee : 0x8e;
        idt[vector][0] = stub >> 16 << 48 | type << 40 | KERNEL_CODE << 16 | (stub & 0xffff);
    }
    struct table_pointer pointer = {sizeof idt - 1, idt};
    asm volatile("lidt %0" : : "m"(pointer) : "memory");
}

void dispatch(struct frame *frame)
{
    if (frame->vector == INVALID_OPCODE && frame->rip == (u64)ring3_end)
        leave_ring3();
    if (!handlers[frame->vector]) {
        report("unexpected_vector", frame->vector);
        report("error", frame->error);
        report("rip", frame->rip);
        report("cs", frame->cs);
        exit(2);
    }
    handlers[frame->vector](frame);
}

void run_in_chosen_ring(void (*function)(void))
{
    static u8 ring;
    if (!ring)
        ring = read_byte();
    if (ring == '3')
        run_in_ring3(function);
    else
        function();
}

void handle_system_calls(u64 (*handler)(u64))
{
    u32 efer;
    asm volatile("rdmsr" : "=a"(efer) : "c"(MSR_EFER) : "rdx");
    system_call_handler = handler;
    write_msr(MSR_EFER, efer | 1);
    write_msr(MSR_STAR, (u64)(USER_DATA - 8) << 48 | (u64)KERNEL_CODE << 32);
    write_msr(MSR_LSTAR, (u64)system_call_entry);
    write_msr(MSR_FMASK, INTERRUPT_FLAG);
}

u64 *page_entry(u64 *root, u64 address, int level)
{
    static u64 tables[24][512] PAGE_ALIGNED;
    static size_t used;
    u64 *table = root;
    for (int at = 4;; at--) {
        u64 *entry = &table[address >> (3 + 9 * at) & 511];
        if (at == level)
            return entry;
        if (!*entry) {
            CHECK(used < COUNT(tables));
            *entry = (u64)tables[used++] | OPEN;
        }
        table = (u64 *)(*entry & -PAGE);
    }
}

void map_kernel(u64 *root)
{
    static const u64 regions[] = {0, 0x200000, UNCLAIMED_MMIO, APIC};
    for (size_t i = 0; i < COUNT(regions); i++)
        *page_entry(root, regions[i], 2) = regions[i] | OPEN | LARGE;
}

void map_page(u64 address, const volatile void *page, u64 bits)
{
    *page_entry(root_table, address, 1) = (u64)page | bits;
    asm volatile("invlpg (%0)" : : "r"(address) : "memory");
}

static void write_apic(enum apic_register offset, u32 value) { *(volatile u32 *)(APIC + offset) = value; }

void keep_timer_running(void)
{
    if (timer_running)
        return;
    timer_running = true;
    /* In nanoseconds. It varies so that ticks do not always land on the same instruction. */
    write_apic(TIMER_COUNT, 50000 + ticks * 7919 % 100000);
}

void raise_tick(void)
{
    const u32 to_self = 1 << 18;
    write_apic(COMMAND, to_self | TIMER);
}

static void handle_tick(struct frame *frame)
{
    ticks++;
    if (on_tick)
        on_tick(frame);
    write_apic(END_OF_INTERRUPT, 0);
    timer_running = false;
}

static void prepare_timer(void)
{
    const u32 enabled = 0x100, by_one = 0xb;
    out8(0x21, 0xff); /* masks the legacy interrupt controller */
    handlers[TIMER] = handle_tick;
    write_apic(SPURIOUS_VECTOR, enabled | (VECTORS - 1));
    write_apic(TIMER_DIVISOR, by_one);
    write_apic(TIMER_VECTOR, TIMER);
}

void kernel_start(void)
{
    load_gdt();
    load_idt();
    map_kernel(root_table);
    load_root(root_table);
    prepare_timer();
    kernel_main();
    exit(0);
}
