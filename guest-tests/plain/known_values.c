/* Puts known values in registers and memory, and passes good and bad pointers. */
#include "guest.h"

const int64_t table[] = {0x1122334455667788, -2, 30, 40};
const char greeting[] = "hello, guest";
const char escapes[] = "\x1b]0;title\x07\x1b[2J\r\n\xc2\x9b\xff";
const char formula[] = "=1+2,\"x\"";
volatile u64 visits;

/* General register number N, in the order of their encoding, gets 0x8877665544332200 + N. */
void set_registers(void);
IN_TEXT(FUNCTION(set_registers,
                 ".irp register, rbx, rbp, r12, r13, r14, r15; push %\\register; .endr\n"
                 "movdqu table(%rip), %xmm0\n"
                 "movdqu table+16(%rip), %xmm15\n"
                 ".set number, 0\n"
                 ".irp register, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15\n"
                 ".if number != 4; movabs $0x8877665544332200 + number, %\\register; .endif\n"
                 ".set number, number + 1\n"
                 ".endr\n"
                 "cmp %eax, %eax; stc\n"
                 SITE(registers_set) "nop\n"
                 ".irp register, r15, r14, r13, r12, rbp, rbx; pop %\\register; .endr\n"
                 "ret"));

PROBED void visit_row(const int64_t *rows, u64 index, const char *name)
{
    CHECK(rows && name && index < COUNT(table));
    visits++;
}

PROBED void visit_pointer(u64 pointer) { asm volatile("" : : "r"(pointer)); }

PROBED void never_called(void) { exit(1); }

PROBED void cpp_method(void) asm("_ZN4shop4Cart3addEi");
void cpp_method(void) { asm volatile("nop"); }

PROBED void rust_function(void) asm("_ZN4shop8checkout17h0123456789abcdefE");
void rust_function(void) { asm volatile("nop"); }

void entry(void)
{
    set_registers();
    for (u64 index = 0; index < COUNT(table); index++)
        visit_row(table, index, index % 2 ? "odd" : "even");

    const u64 pointers[] = {(u64)table, 0x7654321000, 0x8000000000000000, UNCLAIMED_MMIO, 0xfee00030};
    for (size_t i = 0; i < COUNT(pointers); i++)
        visit_pointer(pointers[i]);

    cpp_method();
    rust_function();
    report("line", __LINE__ + 1);
    visits = bump(visits, 100);
    exit(0);
}
