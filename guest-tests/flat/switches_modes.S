/* A boot sector that goes from real to protected to long mode. It adds to bl in each, and exits with it. */
#define TABLES 0x10000

    .globl entry, in_real_mode, enable_protection, far_jump, in_protected_mode, enable_paging, in_long_mode
    .code16
entry:
    mov $0x7000, %sp
    xor %ebx, %ebx
in_real_mode:
    add $1, %bx
    lgdt gdt_pointer
    mov %cr0, %eax
    or $1, %al
enable_protection:
    mov %eax, %cr0
far_jump:
    ljmp $0x08, $1f

    .code32
1:  mov $0x10, %eax
    mov %eax, %ds
    mov %eax, %ss
in_protected_mode:
    inc %ebx /* in long mode this byte would be a prefix */
    movl $TABLES + 0x1003, TABLES
    movl $TABLES + 0x2003, TABLES + 0x1000
    movl $0x83, TABLES + 0x2000
    mov $TABLES, %eax
    mov %eax, %cr3
    mov $0x20, %eax
    mov %eax, %cr4
    mov $0xc0000080, %ecx
    mov $0x100, %eax
    xor %edx, %edx
    wrmsr
    mov $0x80000011, %eax
enable_paging:
    mov %eax, %cr0
    ljmp $0x18, $in_long_mode

    .code64
in_long_mode:
    add $1, %rbx
    mov %bl, %al
    out %al, $0xf4

    .balign 8
gdt:
    .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff, 0x00af9b000000ffff
gdt_pointer:
    .word 31
    .long gdt

    .org 510
    .word 0xaa55
