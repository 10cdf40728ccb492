/* Ends with a triple fault or a reset, in the way that a byte of serial input chooses. It is built in 32 and in 64 bits. */
#include "tables.h"

#define UNMAPPED 0x50000000
#define LARGE_PAGE 0x83
#define CR4_PSE 0x10
#define PIC 0x20
#define PIT 0x40
#define TIMER 0x20

#ifdef __x86_64__
#define AX "%rax"
#else
#define AX "%eax"
#endif

void invalid_opcode(void), overflow_stack(void), jump_astray(void), lose_mappings(void), wait_for_timer(void);
void read_missing_msr(void), handler(void);

IN_TEXT(FUNCTION(invalid_opcode, "nop; ud2")
        FUNCTION(overflow_stack, "mov $" EXPANDED(UNMAPPED) ", %esp; push " AX)
        FUNCTION(jump_astray, "mov $" EXPANDED(UNMAPPED) ", %eax; jmp *" AX)
        FUNCTION(lose_mappings, "mov $empty_page, %eax; mov " AX ", %cr3; nop; ret")
        FUNCTION(wait_for_timer, "sti; 1: hlt; jmp 1b")
        FUNCTION(read_missing_msr, "mov $0x12345678, %ecx; rdmsr; ret")
        FUNCTION(handler, "mov $1, %al; out %al, $" EXPANDED(EXIT_PORT)));

u8 empty_page[PAGE] PAGE_ALIGNED;
struct gate idt[32];

static void fill_idt(u8 access)
{
    for (size_t vector = 0; vector < COUNT(idt); vector++)
        idt[vector] = gate_to(handler, access);
    load_idt(idt, sizeof idt);
}

static void use_paging(void)
{
#ifndef __x86_64__
    static u32 directory[1024] PAGE_ALIGNED = {LARGE_PAGE};
    enable_paging(directory, CR4_PSE);
#endif
}

static void start_timer(void)
{
    static const u8 setup[][2] = {{PIC, 0x11}, {PIC + 1, TIMER}, {PIC + 1, 4}, {PIC + 1, 1}, {PIC + 1, 0xfe},
                                  {PIT + 3, 0x34}, {PIT, 0}, {PIT, 0x10}};
    for (size_t step = 0; step < COUNT(setup); step++)
        out8(setup[step][0], setup[step][1]);
}

void boot_main(void)
{
#ifndef __x86_64__
    static const u64 gdt[] = {0, FLAT(0x9b), FLAT(0x93)};
    load_gdt(gdt, sizeof gdt);
#endif
    print("ready\n");
    u8 choice = read_byte();
    load_idt(0, 1);
    switch (choice) {
    case 'n':
        invalid_opcode();
        break;
    case 'g':
        fill_idt(INTERRUPT_GATE & ~GATE_PRESENT);
        invalid_opcode();
        break;
    case 'u':
        fill_idt(INTERRUPT_GATE);
        use_paging();
        overflow_stack();
        break;
    case 'w':
        use_paging();
        jump_astray();
        break;
    case 'l':
        fill_idt(INTERRUPT_GATE);
        use_paging();
        lose_mappings();
        break;
    case 't':
        start_timer();
        wait_for_timer();
        break;
    case 'm':
        read_missing_msr();
        break;
    case 'c':
        out8(0xcf9, 2);
        out8(0xcf9, 6);
        break;
    case 'k':
        out8(0x64, 0xfe);
        break;
    case 'p':
        out8(0x92, in8(0x92) | 1);
        break;
    }
    CHECK(!"the guest has ended");
}
