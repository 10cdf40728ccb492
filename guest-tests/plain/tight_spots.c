/* Code that leaves a jump probe no slack. At a byte of input, it ends by reading through a bad pointer. */
#include "guest.h"

/* Keeps its argument in the red zone and the flags, with rsp pointing nowhere for a while. */
u64 cramped(u64);
IN_TEXT(FUNCTION(cramped,
    "mov %rdi, -8(%rsp); mov %rdi, -128(%rsp); mov %rsp, %r8; mov $0x7fffffff, %eax; add %edi, %eax; std\n"
    SITE(no_stack) "mov $1, %esp\n"
    SITE(still_none) "mov $2, %esp\n"
    "mov %r8, %rsp; seto %al; movzbl %al, %eax; add -8(%rsp), %rax; add -128(%rsp), %rax; cld; ret"));

/* Its loop comes back to the third byte. */
u64 loops_at_once(u64);
IN_TEXT(FUNCTION(loops_at_once, "xor %eax, %eax; 1: add %rdi, %rax; dec %rdi; jnz 1b; ret"));

/* Only a pointer in its data leads to its second instruction. */
u64 entered_midway(u64);
IN_TEXT(FUNCTION(entered_midway, "inc %edi; 1: lea 1(%rdi), %rax; ret; .fill 4, 1, 0x90")
        ".pushsection .data; .balign 8; midway: .quad 1b; .popsection");
extern u64 (*midway)(u64);

u64 caller_of(void);
IN_TEXT(FUNCTION(callee, "mov (%rsp), %rax; ret"));
IN_TEXT(FUNCTION(caller_of, "push %rbx; call callee\n" SITE(after_call) "pop %rbx; ret"));
extern char after_call[];

/* Each entry but the first is reached by arithmetic alone. */
extern char entries[];
IN_TEXT(".balign 8;" FUNCTION(entries, ".rept 3; push $2; jmp 1f; .balign 8; .endr; 1: pop %rax; ret"));

/* Stores its argument in its own next instruction. */
u8 rewrites_next(u8);
IN_WRITABLE_TEXT(FUNCTION(rewrites_next, "lea 1f + 1(%rip), %rdx\n" SITE(rewriting) "mov %dil, (%rdx); 1: mov $0, %al; ret"));

u64 peek(u64);
IN_TEXT(FUNCTION(peek, "nop\n" "mov (%rdi), %rax; inc %rax; ret"));

void entry(void)
{
    for (u64 turn = 1; turn <= 5; turn++) {
        CHECK(cramped(turn) == 2 * turn + 1);
        CHECK(loops_at_once(turn) == sum_up_to(turn));
        CHECK(entered_midway(turn) == turn + 2 && midway(turn) == turn + 1);
        CHECK(caller_of() == (u64)after_call);
        CHECK(((u64 (*)(void))(entries + 8))() == 2);
        CHECK(rewrites_next(turn) == turn);
        CHECK(peek((u64)&turn) == turn + 1);
    }
    if (read_byte() == 'c')
        peek(1ul << 40);
    exit(0);
}
