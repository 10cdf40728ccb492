/* Loads at 1 MiB, and runs 2 GiB below the top of the address space. */
SECTIONS {
    . = 0xffffffff80100000;
    .text : AT(0x100000) { *(.text .text.*) }
    . = ALIGN(4096);
    .data : { *(.data .data.*) }
    .bss : { *(.bss) }
}
