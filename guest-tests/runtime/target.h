/* For guests that rewrite their own function `target`. */
#pragma once

#include "guest.h"

/* Calls it with 100 in eax. The `cpuid` makes the CPU fetch the code anew. */
static u32 run_target(void)
{
    u32 result, leaf = 0;
    asm volatile("cpuid" : "+a"(leaf) : : "rbx", "rcx", "rdx", "memory");
    asm volatile("mov $100, %0; call target" : "=a"(result) : : "memory");
    return result;
}
