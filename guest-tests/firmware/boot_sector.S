/* Reads its second sector with the BIOS, which then writes to the screen with it. */
    .code16
    .text
    .globl entry
entry:
    xor %ax, %ax
    mov %ax, %ds
    mov %ax, %es
    mov %ax, %ss
    mov $0x7c00, %sp
    mov $0x0201, %ax /* read one sector, from the drive in dl */
    mov $second_sector, %bx
    mov $2, %cx
    xor %dh, %dh
    int $0x13
    jmp second_sector

put_char:
    mov $0x0e, %ah
    xor %bx, %bx
    int $0x10
    ret

    .org 510
    .word 0xaa55

second_sector:
    mov $message, %si
next_char:
    lodsb
    test %al, %al
    jz 1f
    call put_char
    jmp next_char
1:  out %al, $0xf4
message:
    .asciz "Hello from sector two"
    .org 1024
