/*
 * Starts from a Multiboot loader, unless PVH or MULTIBOOT_2 is defined, and calls boot_main(eax, ebx), then exit(0).
 * A 64-bit build enters long mode first, with the low 1 GiB mapped both at 0 and at -2 GiB.
 */
#ifndef BASE
#define BASE 0
#endif
#define PHYSICAL(symbol) (symbol - BASE)

#ifdef PVH
    .section .note.pvh, "a", @note
    .balign 4
    .long 4, 4, 18 /* XEN_ELFNOTE_PHYS32_ENTRY */
    .asciz "Xen"
    .long PHYSICAL(entry)
#elif defined MULTIBOOT_2
    .section .multiboot, "a"
    .set MAGIC, 0xe85250d6
    .balign 8
0:  .long MAGIC, 0, 1f - 0b, (1 << 32) - (MAGIC + 1f - 0b)
    .long 5, 20, 640, 480, 32, 0 /* a frame buffer, and padding */
    .long 0, 8
1:
#else
    .section .multiboot, "a"
    .set MAGIC, 0x1badb002
    .set WANTS_ALIGNED_MODULES_AND_MEMORY_MAP, 3
    .long MAGIC, WANTS_ALIGNED_MODULES_AND_MEMORY_MAP, -(MAGIC + WANTS_ALIGNED_MODULES_AND_MEMORY_MAP)
#endif

    .text
    .code32
    .globl entry
entry:
    mov $PHYSICAL(stack_top), %esp
#ifndef __x86_64__
    push %ebx
    push %eax
    call boot_main
    push $0
    call exit
#else
    mov %eax, %edi
    mov %ebx, %esi
    mov $PHYSICAL(level4), %ebx
    mov $0x20, %ebp /* CR4.PAE */
#ifdef FIVE_LEVELS
    mov $7, %eax
    xor %ecx, %ecx
    push %ebx
    cpuid
    pop %ebx
    bt $16, %ecx
    jnc 1f
    mov $PHYSICAL(level5), %ebx
    bts $12, %ebp
1:
#endif
    mov %ebp, %cr4
    mov %ebx, %cr3
    mov $0xc0000080, %ecx
    rdmsr
    bts $8, %eax
    wrmsr
    lgdt PHYSICAL(gdt_pointer)
    mov %cr0, %eax
    bts $31, %eax
    .globl enable_paging
enable_paging:
    mov %eax, %cr0
    ljmp $8, $PHYSICAL(long_mode)

    .code64
    .globl long_mode
long_mode:
    movabs $linked_address, %rax
    jmp *%rax
linked_address:
    mov $stack_top, %rsp
    mov %edi, %edi
    mov %esi, %esi
    call boot_main
    xor %edi, %edi
    call exit

    .data
    .balign 4096
level5:
    .quad PHYSICAL(level4) + 3, PHYSICAL(level4) + 3
    .fill 510, 8, 0
level4:
    .quad PHYSICAL(level3) + 3
    .fill 510, 8, 0
    .quad PHYSICAL(level3) + 3
level3:
    .quad PHYSICAL(level2) + 3
    .fill 509, 8, 0
    .quad PHYSICAL(level2) + 3, 0
level2:
    .set address, 0
    .rept 512
    .quad address + 0x83
    .set address, address + 0x200000
    .endr
gdt:
    .quad 0, 0x00af9b000000ffff
gdt_pointer:
    .word 15
    .long PHYSICAL(gdt)
#endif

    .bss
    .balign 16
    .skip 0x4000
stack_top:
