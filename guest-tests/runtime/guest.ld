/* Loads at 1 MiB, and is linked `virtual_base` above that. */
ENTRY(entry)
PROVIDE(virtual_base = 0);

PHDRS {
    text PT_LOAD FLAGS(5);
    mixed PT_LOAD FLAGS(7);
    data PT_LOAD FLAGS(6);
    note PT_NOTE;
}

SECTIONS {
    . = virtual_base + 0x100000;
    .text : AT(0x100000) { KEEP(*(.multiboot)) *(.text .text.*) } :text
    .note.pvh : { KEEP(*(.note.pvh)) } :text :note

    /* Code that is written to, or shares its page with data. */
    . = ALIGN(4096);
    .mixed : AT(ADDR(.mixed) - virtual_base) { *(.mixed) . = ALIGN(. + 1, 4096); } :mixed

    .rodata : AT(ADDR(.rodata) - virtual_base) { *(.rodata .rodata.*) } :data
    .eh_frame : { *(.eh_frame) } :data
    .data : { *(.data .data.*) } :data
    .bss : { *(.bss .bss.* COMMON) } :data

    /DISCARD/ : { *(.comment .note.gnu.*) }
}
