/* Calls `bump` three times and then ends in the way that a byte of serial input chooses. */
#include "guest.h"

void invalid_opcode(void), wild_load(void), divide_by_zero(void), triple_fault(void), count_device_bits(void);
void jump_to_self(void);

IN_TEXT(FUNCTION(invalid_opcode, "mov $0x1234abcd, %ebx; ud2")
        FUNCTION(wild_load, "movabs 0x7654321000, %rax; ret")
        FUNCTION(divide_by_zero, "xor %ecx, %ecx; div %ecx; ret")
        FUNCTION(triple_fault, "push $0; push $0; lidt (%rsp); ud2")
        /* KVM must emulate an access to a device, and its emulator has no popcnt. */
        FUNCTION(count_device_bits, "mov $0xe0000000, %eax; popcnt (%rax), %eax; ret")
        FUNCTION(jump_to_self, "jmp jump_to_self"));

void entry(void)
{
    for (int step = 1; step <= 3; step++)
        bump(0, step);
    print("ready\n");

    switch (read_byte()) {
    case 'x':
        exit(read_byte());
    case 'u':
        invalid_opcode();
        break;
    case 'p':
        wild_load();
        break;
    case 'd':
        divide_by_zero();
        break;
    case 't':
        triple_fault();
        break;
    case 'c':
        count_device_bits();
        break;
    case 'j':
        allow_preemption();
        jump_to_self();
        break;
    case 'h':
        asm volatile("cli; hlt");
        break;
    case 'r':
        return;
    case 'f':
        for (;;) {
            print("flood\n");
            bump(0, 0);
        }
    }
    CHECK(!"the guest has ended");
}
