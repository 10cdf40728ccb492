/* Descriptor tables for the guests of boot/, in 32 and in 64 bits. */
#pragma once

#include "guest.h"

#define KERNEL_CODE 0x08
#define KERNEL_DATA 0x10
#define GATE_PRESENT 0x80
#define INTERRUPT_GATE (GATE_PRESENT | 0x0e)

/* A 32-bit segment whose limit counts pages. */
#define SEGMENT(base, pages, access)                                                                          \
    (0xc0ull << 48 | (u64)(access) << 40 | ((u64)(base) & 0xff000000) << 32 | ((u64)(base) & 0xffffff) << 16 | \
     ((u64)((pages) - 1) & 0xf0000) << 32 | (((pages) - 1) & 0xffff))
#define FLAT(access) SEGMENT(0, 1 << 20, access)

struct gate {
    u16 low, selector;
    u8 stack, access;
    u16 middle;
#ifdef __x86_64__
    u64 high;
#endif
};

struct __attribute__((packed)) table {
    u16 limit;
    const void *base;
};

static inline struct gate gate_to(void (*handler)(void), u8 access)
{
    size_t addr = (size_t)handler;
    struct gate gate = {.low = addr, .selector = KERNEL_CODE, .access = access, .middle = addr >> 16};
#ifdef __x86_64__
    gate.high = addr >> 32;
#endif
    return gate;
}

static inline void load_idt(const struct gate *gates, size_t size)
{
    asm volatile("lidt %0" : : "m"((struct table){size - 1, gates}) : "memory");
}

#ifndef __x86_64__
static inline void load_gdt(const u64 *descriptors, size_t size)
{
    asm volatile("lgdt %0; ljmp %1, $1f; 1: mov %2, %%ds; mov %2, %%es; mov %2, %%ss"
                 : : "m"((struct table){size - 1, descriptors}), "i"(KERNEL_CODE), "r"(KERNEL_DATA) : "memory");
}

static inline void enable_paging(const void *root, u32 cr4)
{
    asm volatile("mov %0, %%cr4; mov %1, %%cr3; mov %%cr0, %%eax; or $0x80010000, %%eax; mov %%eax, %%cr0"
                 : : "r"(cr4), "r"(root) : "eax", "memory");
}
#endif
