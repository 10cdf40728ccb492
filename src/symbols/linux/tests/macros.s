# What the kernel's build would do. NEW picks the formats of Linux 6.12 over those of 6.1.
.set CALLER_SP, 1; .set BP, 4; .set SP, 5; .set R10, 6; .set BEHIND_SP, 9
.if NEW
.set CALL, 2; .set REGS, 3; .set IRET, 4; .set END, 1
.pushsection .orc_header, "a"; .fill 20; .popsection
.else
.set CALL, 0; .set REGS, 1; .set IRET, 2; .set END, 4
.endif

.macro orc link, sp_base, sp_offset, bp_base=0, bp_offset=0
.Lrow\@:
.pushsection .orc_unwind_ip, "a"; .long .Lrow\@ - .; .popsection
.pushsection .orc_unwind, "a"; .short \sp_offset, \bp_offset; .byte \sp_base | \bp_base << 4, \link; .popsection
.endm

.macro function name
.type __pfx_\name, @function; __pfx_\name: .fill 16, 1, 0x90; .size __pfx_\name, 16
.globl \name; .type \name, @function; \name: orc CALL, SP, 8
.endm

.macro end name
.size \name, . - \name
.endm

.macro bug flags
.Lbug\@: ud2
.pushsection __bug_table, "a"; .long .Lbug\@ - ., 0; .short 7, \flags; .popsection
.endm

.macro static_key target
.Lkey\@: .nops 5
.pushsection __jump_table, "a"; .long .Lkey\@ - ., \target - .; .quad 0; .popsection
.endm

.macro alternative old, new
.Lold\@: \old
.Lafter\@:
.pushsection .altinstr_replacement, "ax"; .Lnew\@: \new
.Lend\@: .popsection
.pushsection .altinstructions, "a"; .long .Lold\@ - ., .Lnew\@ - .; .fill 2 + 2 * NEW
.byte .Lafter\@ - .Lold\@, .Lend\@ - .Lnew\@; .popsection
.endm
