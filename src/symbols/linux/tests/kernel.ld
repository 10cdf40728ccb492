ENTRY(phys_startup_64)
PHDRS { all PT_LOAD; percpu PT_LOAD; note PT_NOTE; }
SECTIONS {
    . = 0xffffffff81000000;
    .text : AT(0x1000000) { *(.text) } :all
    .altinstr_aux : { *(.altinstr_aux) }
    .altinstr_replacement : { *(.altinstr_replacement) }
    .notes : { *(.note.*) } :all :note
    .data : { *(.data) *(.odd) __start___jump_table = .; *(__jump_table) __stop___jump_table = .; } :all
    .rodata : ALIGN(8) { *(.rodata) }
    .data..percpu PER_CPU : AT(0x1100000) { *(.data..percpu) } :percpu
    phys_startup_64 = ABSOLUTE(startup_64 - 0xffffffff80000000);
}
