/* The ways into and out of the kernel. */
#include "kernel.h"

.macro function name
    .globl \name
    .type \name, @function
\name:
.endm

.macro end name
    .size \name, . - \name
.endm

    .text
function entry
    mov $kernel_stack_top, %esp
    call kernel_start
end entry

/* One stub of STUB_SIZE bytes for each vector. */
    .balign STUB_SIZE
function vector_stubs
    .set vector, 0
    .rept VECTORS
    .if vector != 8 && (vector < 10 || vector > 14) && vector != 17
    push $0 /* in place of an error code */
    .endif
    push $vector
    jmp interrupt_entry
    .balign STUB_SIZE
    .set vector, vector + 1
    .endr
end vector_stubs

function interrupt_entry
    .irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11
    push %\register
    .endr
    cld
    mov %rsp, %rdi
    call dispatch
    .irp register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax
    pop %\register
    .endr
    add $16, %rsp
    .globl interrupt_return
interrupt_return:
    iretq
end interrupt_entry

function run_in_ring3
    .irp register, rbx, rbp, r12, r13, r14, r15
    push %\register
    .endr
    pushf
    mov %rsp, saved_kernel_rsp(%rip)
    mov (%rsp), %rax
    push $USER_DATA
    push $user_stack_top
    push %rax
    push $USER_CODE
    push $ring3_start
    iretq
ring3_start:
    call *%rdi
    .globl ring3_end
ring3_end:
    ud2 /* `dispatch` answers this one with `leave_ring3` */
end run_in_ring3

function leave_ring3
    mov $KERNEL_DATA, %eax
    mov %eax, %ss
    mov saved_kernel_rsp(%rip), %rsp
    popf
    .irp register, r15, r14, r13, r12, rbp, rbx
    pop %\register
    .endr
    ret
end leave_ring3

function system_call_entry
    mov %rsp, saved_user_rsp(%rip)
    mov $system_call_stack_top, %esp
    push %rcx
    push %r11
    call *system_call_handler(%rip)
    pop %r11
    pop %rcx
    mov saved_user_rsp(%rip), %rsp
    mov %cs, %edx
    test $3, %dl
    jz system_call_return
    /* Under PVM, `syscall` comes here without leaving ring 3, where `sysretq` would fault. */
    push %r11
    popf
    jmp *%rcx
    .globl system_call_return
system_call_return:
    sysretq
end system_call_entry

    .bss
    .balign 4096
    .globl interrupt_stack_top
    .skip STACK_SIZE
kernel_stack_top:
    .skip STACK_SIZE
user_stack_top:
    .skip STACK_SIZE
interrupt_stack_top:
    .skip STACK_SIZE
system_call_stack_top:
saved_kernel_rsp:
    .skip 8
saved_user_rsp:
    .skip 8
