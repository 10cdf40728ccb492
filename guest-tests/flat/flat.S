/* A flat binary of BITS bits. It exits with the size of a stack slot, which shows the mode that it ran in. */
#if BITS == 16
    .code16
#define STACK %sp
#define COPY %bx
#elif BITS == 32
    .code32
#define STACK %esp
#define COPY %ebx
#else
#define STACK %rsp
#define COPY %rbx
#endif

    .globl entry, measure
entry:
    mov $0x7000, STACK
    mov STACK, COPY
    call measure
    out %al, $0xf4
measure:
    sub STACK, COPY
    mov %bl, %al
    ret
