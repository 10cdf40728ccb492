/* Starts three more vCPUs with INIT and SIPI. Each calls `bump` with its APIC id. */
#include "guest.h"

#define TRAMPOLINE 0x8000
#define APIC(offset) (*(volatile u32 *)(0xfee00000 + (offset)))

extern char trampoline[], trampoline_end[];
static volatile u32 started;

IN_TEXT(".code16\n"
        "trampoline: lgdtl %cs:gdt_pointer - trampoline\n"
        "mov %cr0, %eax; or $1, %al; mov %eax, %cr0; ljmpl $8, $protected\n"
        "gdt_pointer: .word 23; .long gdt\n"
        "trampoline_end:\n"
        ".code32\n"
        "protected: mov $16, %eax; mov %eax, %ds; mov %eax, %es; mov %eax, %ss\n"
        "mov $0x1000, %esp; lock xadd %esp, next_stack; call other_main\n"
        "1: cli; hlt; jmp 1b\n"
        ".data; .balign 8\n"
        "gdt: .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff\n"
        "next_stack: .long 0x20000");

void other_main(void) { atomic_add(&started, bump(0, APIC(0x20) >> 24)); }

static void send(u32 apic_id, u32 command)
{
    APIC(0x310) = apic_id << 24;
    APIC(0x300) = command;
}

void boot_main(void)
{
    const u32 init = 0x4500, start_up = 0x4600;
    memcpy((void *)TRAMPOLINE, trampoline, trampoline_end - trampoline);
    APIC(0xf0) = 0x1ff;
    CHECK(started == 0);
    for (u32 id = 1; id <= 3; id++) {
        send(id, init);
        send(id, start_up | TRAMPOLINE / PAGE);
        send(id, start_up | TRAMPOLINE / PAGE);
        while (started != sum_up_to(id))
            asm volatile("pause");
    }
}
