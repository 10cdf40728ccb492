.include "macros.s"
.section .note.Linux, "a", @note; .long 6, 4, 0x100; .asciz "Linux"; .balign 4; .long 0
.section .note.Xen, "a", @note; .long 4, 4, 18; .asciz "Xen"; .long 0x1000001

.text
.globl _stext, startup_64
_stext:
startup_64: orc END, 0, 0
    call vfs_read
    hlt
    end startup_64

# Each way out is reached by one kind of edge alone.
function vfs_read
    static_key .Lkeyed
.Lload: mov (%rdi), %eax
    .pushsection __ex_table, "a"; .long .Lload - ., .Lfaulted - ., 0; .popsection
    alternative ".nops 5", "jmp .Lreplaced"
    jz vfs_read.cold
    alternative "jmp .Ltest", ""
    .pushsection .altinstr_aux, "ax"; .Ltest: testb $1, (%rdi); jnz .Lhas; jmp .Llacks; .popsection
    jmp __x86_indirect_thunk_r11
.Lhas: jmp vfs_write
.Llacks: jmp __SCT__hook
.Lkeyed: jmp __x86_return_thunk
.Lfaulted: jmp srso_return_thunk
.Lreplaced: bug 0
    ret
    end vfs_read

function vfs_write
    push %rbp; orc CALL, SP, 16, CALLER_SP, -16
    mov %rsp, %rbp; orc CALL, BP, 16, CALLER_SP, -16
    call *%rax
    end vfs_write
    .fill 7, 1, 0x90

.type vfs_read.cold, @function
vfs_read.cold: orc CALL, SP, 40
    bug 1
    ret
    end vfs_read.cold

function wide
    iretq
    ret
    end wide
function wide.isra.0
    ret
    end wide.isra.0
# Two bytes into the `mov`, its bytes are those of a `ret`.
function twice
    bug 17, "mov $1, %rdx"
    ret
    end twice
function on_irq_stack
    nop; orc CALL, BEHIND_SP, 24
    call *%rax
    end on_irq_stack

asm_interrupt: orc IRET, SP, 0
    nop; orc REGS, SP, 0
    call on_irq_stack
    end asm_interrupt

.irp thunk, __x86_return_thunk, srso_return_thunk, __x86_indirect_thunk_r11, __SCT__hook, srso_safe_ret
.globl \thunk; \thunk: orc CALL, SP, 8
    ret
    end \thunk
.endr

# This makes all of .data executable, and `nm` then takes its symbols for functions.
.if VERSION >= 619; .section .odd, "awx"; .byte 0; .endif
.data
.globl linux_banner; linux_banner: .asciz "Linux version 6.0-test (nobody)"
.section .data..percpu, "aw"
.quad 0
.globl this_cpu; this_cpu: .quad 0x1234
.section .rodata; .quad 1; __start_rodata: .incbin "kallsyms"
.section .BTF, "a"; .incbin "btf"
