/* Writes data of every width on the same page as a function that it keeps calling. */
#include "guest.h"

extern volatile u8 data[256];
u64 neighbour(u64);

IN_WRITABLE_TEXT(FUNCTION(neighbour, "lea 1(%rdi), %rax; ret") ".balign 64\n" SITE(data) ".skip 256");

static u8 pattern[64];
static u64 calls;

static void check_stored(size_t offset, size_t length)
{
    CHECK(memcmp((u8 *)data + offset, pattern, length) == 0);
    CHECK(data[offset - 1] == 0 && data[offset + length] == 0);
    memset((u8 *)data + offset, 0, length);
    calls = neighbour(calls);
}

static void plain_stores(void)
{
    asm volatile("mov pattern, %%al; mov %%al, data+1" : : : "rax", "memory");
    check_stored(1, 1);
    asm volatile("mov pattern, %%ax; add %%ax, data+3" : : : "rax", "memory");
    check_stored(3, 2);
    asm volatile("mov pattern, %%eax; xchg %%eax, data+5" : : : "rax", "memory");
    check_stored(5, 4);
    asm volatile("pushq pattern; popq data+61" : : : "memory");
    check_stored(61, 8);
    memcpy((u8 *)data + 7, pattern, sizeof pattern);
    check_stored(7, sizeof pattern);
}

static void sse_stores(void)
{
    asm volatile("movdqu pattern, %%xmm0; movdqu %%xmm0, data+9" : : : "memory");
    check_stored(9, 16);
    asm volatile("movaps %%xmm0, data+16" : : : "memory");
    check_stored(16, 16);
}

/* KVM's own emulator has none of these, so they fail if the page is treated as a device. */
static void rare_stores(void)
{
    asm volatile("movdqu pattern, %%xmm0; pextrd $0, %%xmm0, data+9" : : : "memory");
    check_stored(9, 4);
    asm volatile("movlps %%xmm0, data+9" : : : "memory");
    check_stored(9, 8);
    asm volatile("vmovdqu pattern, %%ymm1; vmovdqu %%ymm1, data+33" : : : "memory");
    check_stored(33, 32);
}

void entry(void)
{
    for (size_t i = 0; i < sizeof pattern; i++)
        pattern[i] = 0xc0 + i;
    plain_stores();
    sse_stores();
    if (read_byte() == 'v')
        rare_stores();
    report("calls", calls);
    exit(0);
}
