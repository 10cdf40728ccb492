/* A 32-bit kernel whose every vector leads to one handler, so that the handler's address tells nothing. */
#include "tables.h"

#define PIC 0x20
#define PIT 0x40
#define TIMER 0x20

static u64 gdt[3] = {0, FLAT(0x9b), FLAT(0x93)};
static struct gate idt[256];
u32 deliveries, saved_stack, resume_at;

void handler(void);
IN_TEXT(FUNCTION(handler, "incl deliveries; mov saved_stack, %esp; jmp *resume_at"));

#define RAISE(code) asm volatile("mov %%esp, saved_stack; movl $1f, resume_at;" code "; 1:" : : : "eax", "memory", "cc")

static void start_timer(void)
{
    static const u8 setup[] = {TIMER, 1 << 2, 1, 0xfe};
    out8(PIC, 0x11);
    for (size_t i = 0; i < COUNT(setup); i++)
        out8(PIC + 1, setup[i]);
    out8(PIT + 3, 0x34);
    out8(PIT, 0);
    out8(PIT, 0x10);
}

PROBED void boot_main(void)
{
    load_gdt(gdt, sizeof gdt);
    for (size_t vector = 0; vector < COUNT(idt); vector++)
        idt[vector] = gate_to(handler, INTERRUPT_GATE);
    load_idt(idt, sizeof idt);

    RAISE(SITE(calls) "int $0x80");
    RAISE(SITE(breaks) "int3");
    RAISE("mov $0x40, %%eax;" SITE(loads) "mov %%eax, %%fs");
    /* With AF set, the saved flags pass for a selector. */
    RAISE("mov $15, %%eax; inc %%eax;" SITE(undefined) "ud2");
    start_timer();
    RAISE("sti; hlt;" SITE(wakes) "nop");
    report("deliveries", deliveries);
}
