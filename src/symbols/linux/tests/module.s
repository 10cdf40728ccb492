.include "macros.s"
.section .modinfo, "a"; .asciz "license=GPL", "name=my_driver", "vermagic=6.0-test SMP"
.section .BTF; .incbin "module-btf"

.text
function transmit
    static_key .Lkeyed
    jz 1f
    jmp in_another_module
1:  jmp vfs_write
.Lkeyed: jmp __x86_return_thunk
    end transmit

.section .init.text, "ax"
function start
    push %rax; orc CALL, SP, 16
    call vfs_read
    pop %rax; orc CALL, SP, 8
    jmp transmit
    end start

.data
table: .quad start, linux_banner
