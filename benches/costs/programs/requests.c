/*
 * Calls `work`, which is C, CALLS times with a pointer to a random request and a count: as a guest or, with -DPROGRAM, as a
 * program. With -DOWN_TABLES it is a kernel that starts in ring 0, loads page tables of its own, and goes to ring 3.
 */
typedef unsigned long u64;

static struct request {
    u64 len;
    char name[24];
} requests[1 << 8];

/* Where the guest may have handlers, no jump moves a load. */
#ifdef NO_LOAD
#define LENGTH(p) ((u64)(p))
#else
#define LENGTH(p) (p)->len
#endif

__attribute__((noipa)) u64 work(struct request *p, u64 count) { return LENGTH(p) * 0x101 + count; }

__attribute__((no_instrument_function)) int main(void)
{
    unsigned random = 0;
    int is_wrong = 0;
    for (unsigned index = 0; index < 1 << 8; index++) {
        requests[index].len = index;
        for (int letter = 0; letter < 16; letter++)
            requests[index].name[letter] = 'a' + (random = random * 1664525 + 1013904223) % 26;
    }
    for (u64 count = 0; count < CALLS; count++) {
        random = random * 1664525 + 1013904223;
        is_wrong |= work(&requests[random >> 24], count) != LENGTH(&requests[random >> 24]) * 0x101 + count;
    }
    return is_wrong;
}

#ifdef OWN_TABLES
#include "../../../images/markers/guestflow.h"

GUESTFLOW_JUMP_SPACE(64, 2048);

static u64 root[512] __attribute__((aligned(4096)));
#endif

#ifndef PROGRAM
void entry(void)
{
#ifdef OWN_TABLES
    volatile u64 *given;
    asm volatile("mov %%cr3, %0" : "=r"(given));
    for (int index = 0; index < 512; index++)
        root[index] = given[index];
    asm volatile("mov %0, %%cr3" : : "r"((u64)root - OWN_TABLES) : "memory");
    asm volatile("mov %%rsp, %%rax; push $0x1b; push %%rax; push $0x3002; push $0x23; push $1f; iretq; 1:" : : : "rax");
#endif
    asm volatile("out %0, $0xf4" : : "a"((char)main()));
}
#endif
