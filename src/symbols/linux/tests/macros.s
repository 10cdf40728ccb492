# What the build of Linux VERSION would do.
.set BP, 4; .set R10, 6; .set BEHIND_SP, 9
.if VERSION < 701
.set CALLER_SP, 1; .set SP, 5
.else
.set CALLER_SP, 8; .set SP, 3
.endif
.if VERSION < 604
.set CALL, 0; .set REGS, 1; .set IRET, 2; .set END, 4
.else
.set CALL, 2; .set REGS, 3; .set IRET, 4; .set END, 1
.pushsection .orc_header, "a"
.if VERSION < 701
.long 0xbf325dfe, 0x3bd61b58, 0xc6a5a92c, 0x25a6a55b, 0x24feb3ea
.elseif VERSION < 900
.long 0xad367c13, 0xddc42776, 0x76219355, 0xbdcd0ebb, 0x82fc4150
.else
.fill 20
.endif
.popsection
.endif

# `count` bytes in the versions from `first` up to `end`.
.macro between first, end, count
.if VERSION >= \first && VERSION < \end; .fill \count; .endif
.endm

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

.macro bug flags, instruction=ud2
.Lbug\@: \instruction
.pushsection __bug_table, "a"; .long .Lbug\@ - ., 0; between 619, 999, 4; between 900, 999, 4; .short 7, \flags; .popsection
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
.pushsection .altinstructions, "a"; .long .Lold\@ - ., .Lnew\@ - .; .fill 2; between 603, 999, 2; between 900, 999, 3
.byte .Lafter\@ - .Lold\@, .Lend\@ - .Lnew\@; between 0, 510, 1; .popsection
.endm
