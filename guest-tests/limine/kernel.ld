/* Linked at `base`, with the requests between their markers. Segments share no page. */
ENTRY(entry)

SECTIONS {
    . = base;
    .text : { *(.text .text.*) }
    . = ALIGN(4096);
    .rodata : { *(.rodata .rodata.*) }
    .dynsym : { *(.dynsym) }
    .dynstr : { *(.dynstr) }
    .gnu.hash : { *(.gnu.hash) }
    .rela.dyn : { *(.rela.dyn) }
    . = ALIGN(4096);
    .data : { KEEP(*(.decoy)) KEEP(*(.first)) KEEP(*(.requests)) KEEP(*(.last)) *(.data .data.*) }
    .dynamic : { *(.dynamic) }
    .bss : { *(.bss .bss.*) }
    /DISCARD/ : { *(.eh_frame* .note.*) }
}
