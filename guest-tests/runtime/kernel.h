/* A one-CPU kernel with its own GDT, TSS, IDT and page tables. It runs `kernel_main` and then exits with 0. */
#pragma once

#define KERNEL_CODE 0x08
#define KERNEL_DATA 0x10
#define USER_DATA 0x1b
#define USER_CODE 0x23
#define TSS_SELECTOR 0x28

#define VECTORS 48
#define STUB_SIZE 16
#define STACK_SIZE 0x4000

#ifndef __ASSEMBLER__
#include "guest.h"

enum vector { DIVIDE_ERROR, DEBUG, BREAKPOINT = 3, INVALID_OPCODE = 6, PROTECTION = 13, PAGE_FAULT, TIMER = 32 };
enum flag { CARRY_FLAG = 1, TRAP_FLAG = 0x100, INTERRUPT_FLAG = 0x200 };
enum page_bit { PRESENT = 1, WRITABLE = 2, USER = 4, ACCESSED = 0x20, DIRTY = 0x40, LARGE = 0x80 };
#define OPEN (PRESENT | WRITABLE | USER)

#define MSR_FS_BASE 0xc0000100
#define MSR_GS_BASE 0xc0000101

/* Virtual addresses from here on are unmapped until a guest maps them. */
#define SPARE 0x8000000000ul

struct frame {
    u64 r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax;
    u64 vector, error, rip, cs, rflags, rsp, ss;
};

void kernel_main(void);

/* A vector without a handler ends the run with code 2. */
extern void (*handlers[VECTORS])(struct frame *);

/* Runs `function` in ring 3, with no access to ports and with the caller's interrupt flag. */
void run_in_ring3(void (*function)(void));
/* Runs `function` in the ring that the first byte of serial input names. */
void run_in_chosen_ring(void (*function)(void));
/* Makes `syscall` call `handler` with rdi, and return its result in rax. */
void handle_system_calls(u64 (*handler)(u64));

extern u64 root_table[512];
/* The entry for `address` in its table of `level`, where level 1 maps 4 KiB. Makes the tables above it. */
u64 *page_entry(u64 *root, u64 address, int level);
/* Maps the low 4 MiB and the devices to themselves, open to ring 3. */
void map_kernel(u64 *root);
void map_page(u64 address, const volatile void *page, u64 bits);

/*
 * Starts the timer unless it is running; it fires once, in about 100 us, and `on_tick` then runs.
 * Calling this from the main loop gives up to 10 kHz, yet a slow host still gets work done between ticks.
 */
void keep_timer_running(void);
/* Makes the timer's interrupt pending at once. */
void raise_tick(void);
extern void (*on_tick)(struct frame *);
extern volatile u64 ticks;

static inline void enable_interrupts(void) { asm volatile("sti" : : : "memory"); }
static inline void disable_interrupts(void) { asm volatile("cli" : : : "memory"); }
static inline void load_root(u64 *root) { asm volatile("mov %0, %%cr3" : : "r"(root) : "memory"); }

static inline void write_msr(u32 msr, u64 value)
{
    asm volatile("wrmsr" : : "c"(msr), "a"((u32)value), "d"(value >> 32) : "memory");
}

static inline u64 fault_address(void)
{
    u64 address;
    asm volatile("mov %%cr2, %0" : "=r"(address));
    return address;
}
#endif
