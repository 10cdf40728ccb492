/* The function that most tests probe. It is in assembly so that they can rely on its instructions. */
    .text
    .globl bump
    .type bump, @function
bump:
#ifdef __x86_64__
    lea (%rdi, %rsi), %rax
#else
    mov 4(%esp), %eax
    add 8(%esp), %eax
#endif
    ret
    .size bump, . - bump
