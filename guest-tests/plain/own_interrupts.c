/*
 * Keeps guestflow's page tables but has an IDT of its own, for ring 0. Every vCPU calls `work` in a loop, and so do
 * the handlers of its timer and of the NMIs that its neighbour sends. It stops at a byte of input, once both
 * have run on every vCPU.
 */
#include "guest.h"

#define APIC(offset) (*(volatile u32 *)(0xfee00000ul + (offset)))
enum { ID = 0x20, END = 0xb0, SPURIOUS = 0xf0, COMMAND = 0x300, TARGET = 0x310, TIMER = 0x320, DELAY = 0x380 };
enum { NMI = 2, TICK = 32, VECTORS = 48, MAX_CPUS = 4 };

/* Returns 3 * argument + 1. A jump moves several of its instructions, and the carry flag is live among them. */
u64 work(u64);
IN_TEXT(FUNCTION(work, "mov %rdi, %rax; stc\n" SITE(work_add) "adc %rdi, %rax; add %rdi, %rax\n"
                 SITE(work_long) "test $0x7fffffff, %eax; ret; .fill 4, 1, 0xcc"));

/* Turns interrupts on, which leaves it one more instruction before the first. */
void open_up(void);
IN_TEXT(FUNCTION(open_up, "sti\n" SITE(in_shadow) "mov $1, %eax; ret"));

static struct {
    u64 calls[3];
    volatile bool timer_running;
} cpus[MAX_CPUS];
static volatile bool stopping;

static u32 own_cpu(void) { return APIC(ID) >> 24; }

PROBED static void call_work(int from)
{
    u64 argument = (u64)from << 32 | cpus[own_cpu()].calls[from]++;
    CHECK(work(argument) == 3 * argument + 1);
}

__attribute__((interrupt)) static void on_tick(void *frame __attribute__((unused)))
{
    call_work(1);
    cpus[own_cpu()].timer_running = false;
    APIC(END) = 0;
}

__attribute__((interrupt)) static void on_nmi(void *frame __attribute__((unused)))
{
    if (!stopping)
        call_work(2);
}

static void load_idt(void)
{
    static u64 idt[VECTORS][2];
    idt[NMI][0] = (u64)on_nmi >> 16 << 48 | 0x8eul << 40 | 8 << 16 | ((u64)on_nmi & 0xffff);
    idt[TICK][0] = (u64)on_tick >> 16 << 48 | 0x8eul << 40 | 8 << 16 | ((u64)on_tick & 0xffff);
    struct __attribute__((packed)) {
        u16 limit;
        void *base;
    } pointer = {sizeof idt - 1, idt};
    asm volatile("lidt %0" : : "m"(pointer) : "memory");
}

static bool all_were_interrupted(u32 count)
{
    for (u32 cpu = 0; cpu < count; cpu++)
        if (cpus[cpu].calls[1] < 10 || cpus[cpu].calls[2] == 0)
            return false;
    return true;
}

void entry(u32 cpu, u32 count)
{
    load_idt();
    out8(0x21, 0xff); /* masks the legacy interrupt controller */
    APIC(SPURIOUS) = 0x100 | (VECTORS - 1);
    APIC(TIMER) = TICK;
    open_up();
    start_together(count);
    if (cpu == 0)
        print("spinning\n");
    for (u64 turn = 1; !stopping; turn++) {
        if (!cpus[cpu].timer_running) {
            cpus[cpu].timer_running = true;
            APIC(DELAY) = 50000 + turn * 7919 % 100000;
        }
        call_work(0);
        if (turn % 64 == 0) {
            APIC(TARGET) = (cpu + 1) % count << 24;
            APIC(COMMAND) = 0x400;
            if (cpu == 0 && turn >= SCALED(3000) && all_were_interrupted(count) && has_input())
                stopping = true;
        }
    }
    asm volatile("cli" : : : "memory");
    if (!finished_last(count))
        return;
    for (u32 each = 0; each < 3 * count; each++)
        report_nth("calls", each, cpus[each / 3].calls[each % 3]);
    exit(0);
}
