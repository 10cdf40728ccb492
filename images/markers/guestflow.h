/* Markers for a guest that guestflow traces. Copy this file into the guest; it needs ring 0 or access to port 0x6766.
 * On any other machine the port leads nowhere. SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef GUESTFLOW_H
#define GUESTFLOW_H

static inline void guestflow_marker(unsigned operation, const char *text, unsigned long number, unsigned long size)
{
    __asm__ volatile("outl %%eax, %%dx" : : "d"(0x6766), "a"(operation), "S"(text), "D"(number), "c"(size) : "memory");
}

/* Leaves a text in the recording. */
static inline void guestflow_text(const char *text) { guestflow_marker(1, text, 0, 0); }

/* Between these, this vCPU's records carry the range's name. Ranges nest. */
static inline void guestflow_push(const char *name) { guestflow_marker(2, name, 0, 0); }
static inline void guestflow_pop(void) { guestflow_marker(3, 0, 0, 0); }

/* Between these, this vCPU's records carry the id. Ids nest. */
static inline void guestflow_correlate(unsigned long id) { guestflow_marker(4, 0, id, 0); }
static inline void guestflow_uncorrelate(void) { guestflow_marker(5, 0, 0, 0); }

/* Between these, generated code has a name in samples and stacks. */
static inline void guestflow_name_code(const char *name, const void *start, unsigned long size)
{
    guestflow_marker(6, name, (unsigned long)start, size);
}
static inline void guestflow_forget_code(const void *start) { guestflow_marker(7, 0, (unsigned long)start, 0); }

/* Write this once, outside any function, to give a kernel with its own page tables jump probes. It sets aside so many KiB,
 * in multiples of 4, for generated code and for the logs of all vCPUs. The manual's page on probes says what it promises. */
#define GUESTFLOW_JUMP_SPACE(stubs_kib, logs_kib)                                      \
    __asm__(GUESTFLOW_AREA("guestflow_stubs", ".text.guestflow, \"axR\"", #stubs_kib) \
            GUESTFLOW_AREA("guestflow_logs", ".data.guestflow, \"awR\"", #logs_kib))
#define GUESTFLOW_AREA(name, section, kib)                                                         \
    ".pushsection " section "\n.balign 4096\n.globl " name "\n.type " name ", @object\n" name ":\n" \
    ".zero " kib " * 1024\n.size " name ", . - " name "\n.popsection\n"

#endif
