/* Runs instructions that are hard to probe for their length, their place or their operands. */
#include "guest.h"

u64 cell = 6;
u64 one_byte_run(u64), across_pages(u64), rip_relative(u64), branches(u64);
void copy_bytes(void *to, const void *from, size_t length);

IN_TEXT(FUNCTION(one_byte_run, "push %rdi; pop %rax; nop; stc; cmc; cld; xchg %eax, %ecx; xchg %eax, %ecx\n"
                               "cwtl; cltd; push %rax; pop %rdx; ret")

        ".balign 4096; .skip 4096 - 3, 0x90\n"
        FUNCTION(across_pages, "movabs $0x0102030405060708, %rax; jmp 1f\n"
                               ".balign 4096; .skip 4096 - 2, 0x90\n"
                               "1:" SITE(second_crossing) "imul $0x10001, %rdi, %rdi; add %rdi, %rax; ret")

        FUNCTION(rip_relative, "mov cell(%rip), %rax; imul $3, cell(%rip), %rcx; add %rcx, %rax\n"
                               "addq $0x1234, cell(%rip); rolq $3, cell(%rip); xadd %rdi, cell(%rip)\n"
                               "lea cell(%rip), %rcx; add (%rcx), %rax; pushq cell(%rip); popq cell(%rip); ret")

        FUNCTION(branches, "xor %eax, %eax; mov %rdi, %rcx\n"
                           "1: add %rcx, %rax; loop 1b\n"
                           "jrcxz 2f; ud2\n"
                           "2: call 3f\n"
                           "3: pop %rdx; add %rdx, %rax\n"
                           "push %rax; lea 4f(%rip), %rdx; call *%rdx; ret\n"
                           "4: ret $8")

        FUNCTION(copy_bytes, "mov %rdx, %rcx\n" SITE(repeated) "rep movsb; ret"));

void entry(void)
{
    for (u32 round = 1; round <= 3; round++) {
        report_nth("one_byte_run", round, one_byte_run(0x7ffe + round));
        report_nth("across_pages", round, across_pages(round));
        report_nth("rip_relative", round, rip_relative(round));
        report_nth("branches", round, branches(round));
    }

    /* Long enough that an emulator breaks it into several steps. */
    static u8 from[3000], to[3000];
    memset(from, 0x5a, sizeof from);
    copy_bytes(to, from, sizeof to);
    CHECK(memcmp(to, from, sizeof to) == 0);
    exit(0);
}
