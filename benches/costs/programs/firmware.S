/* For QEMU: from reset straight to the guest's entry in long mode, so that no BIOS counts against it. */
    .code16
start:
    movl $0x2003, 0x1000
    movl $0x3003, 0x2000
    movl $0x83, 0x3000
    movl $0x200083, 0x3008
    mov $0x1000, %eax
    mov %eax, %cr3
    mov $0x20, %eax
    mov %eax, %cr4
    mov $0xc0000080, %ecx
    mov $0x100, %eax
    xor %edx, %edx
    wrmsr
    lgdtl %cs:gdt_pointer - start
    mov $0x80000011, %eax
    mov %eax, %cr0
    ljmpl $8, $0xf0000 + long_mode - start

    .code64
long_mode:
    mov $0x80000, %esp
    xor %edi, %edi
    mov $1, %esi
    mov $ENTRY, %eax
    call *%rax

gdt:
    .quad 0, 0x00af9b000000ffff
gdt_pointer:
    .word 15
    .long 0xf0000 + gdt - start

    .code16
    .org 0xfff0
    ljmp $0xf000, $0
    .org 0x10000
