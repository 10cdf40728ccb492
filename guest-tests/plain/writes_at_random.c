/* Each vCPU makes a seeded mix of writes on and around `target`, which crosses a page's end, and logs them. */
#include "guest.h"

/* Linked high, the image is also mapped where it is loaded. */
#ifndef BASE
#define BASE 0
#endif
#define WRITES (30 + SCALED(270))
#define MAX_CPUS 4

struct { u8 below[PAGE - 24], target[48], above[PAGE - 24]; } arena PAGE_ALIGNED;

/* Each writes from `source` to `to`, at the label of its name with `_at`. The locked ones return what they found. */
#define WRITER(name, before, instruction, after) \
    u64 name(u8 *to, const u8 *source, u64 size); \
    IN_TEXT(FUNCTION(name, before "\n" SITE(name##_at) instruction "\n" after "\nret"))
WRITER(store_1, "mov (%rsi), %al", "mov %al, (%rdi)", "");
WRITER(store_2, "mov (%rsi), %ax", "mov %ax, (%rdi)", "");
/* The byte before this one could be a prefix. */
WRITER(store_4, "mov (%rsi), %eax; mov $0x48, %cl", "mov %eax, (%rdi)", "");
WRITER(store_8, "mov (%rsi), %rax", "mov %rax, (%rdi)", "");
WRITER(vector, "movups (%rsi), %xmm0", "movups %xmm0, (%rdi)", "");
WRITER(pushes, "mov (%rsi), %rax; add $8, %rdi; xchg %rdi, %rsp", "push %rax", "mov %rdi, %rsp");
WRITER(copies, "mov %rdx, %rcx", "rep movsb", "");
WRITER(fills, "mov %rdx, %rcx; mov (%rsi), %al", "rep stosb", "");
WRITER(fills_down, "mov %rdx, %rcx; mov (%rsi), %al; lea -1(%rdi, %rdx), %rdi; std", "rep stosb", "cld");
WRITER(exchanges, "mov (%rsi), %eax", "xchg %eax, (%rdi)", "");
WRITER(adds, "mov (%rsi), %eax", "lock xadd %eax, (%rdi)", "");

enum { COPIES = 6, FILLS, FILLS_DOWN, EXCHANGES, ADDS };
static u64 (*const writers[])(u8 *, const u8 *, u64) = {
    store_1, store_2, store_4, store_8, vector, pushes, copies, fills, fills_down, exchanges, adds,
};
static const u8 sizes[] = {1, 2, 4, 8, 16, 8, 0, 0, 0, 4, 4};

static struct entry {
    u64 site;
    /* From 32 bytes below `target`. */
    u8 offset, size, is_locked;
    u8 found[4], bytes[40];
} __attribute__((packed)) log[MAX_CPUS][WRITES] PAGE_ALIGNED;

extern char store_1_at[], store_2_at[], store_4_at[], store_8_at[], vector_at[], pushes_at[], copies_at[], fills_at[],
    fills_down_at[], exchanges_at[], adds_at[];
static const char *const sites[] = {
    store_1_at, store_2_at, store_4_at, store_8_at, vector_at, pushes_at, copies_at, fills_at, fills_down_at, exchanges_at, adds_at,
};

static u32 next(u64 *state)
{
    *state = *state * 6364136223846793005ul + 1442695040888963407ul;
    return *state >> 33;
}

static void write_one(struct entry *entry, u64 *random)
{
    u32 kind = next(random) % COUNT(writers);
    u8 source[sizeof entry->bytes];
    entry->site = (u64)sites[kind];
    entry->is_locked = kind >= EXCHANGES;
    entry->offset = next(random) % 96 & (entry->is_locked ? ~3 : ~0);
    entry->size = sizes[kind] ?: 1 + next(random) % sizeof entry->bytes;
    for (u32 at = 0; at < entry->size; at++)
        source[at] = entry->bytes[at] = at > 0 && (kind == FILLS || kind == FILLS_DOWN) ? source[0] : next(random);
    u64 to = (u64)&arena + sizeof arena.below - 32 + entry->offset - (next(random) % 2 ? BASE : 0);
    u32 found = writers[kind]((u8 *)to, source, entry->size), sum;
    memcpy(entry->found, &found, 4);
    if (kind == ADDS) {
        memcpy(&sum, source, 4);
        sum += found;
        memcpy(entry->bytes, &sum, 4);
    }
}

static void print_hex(const void *bytes, size_t length)
{
    for (const u8 *byte = bytes; length--; byte++) {
        out8(SERIAL, "0123456789abcdef"[*byte >> 4]);
        out8(SERIAL, "0123456789abcdef"[*byte & 15]);
    }
}

void entry(u32 cpu, u32 cpus)
{
    u64 random = cpu + 1;
    CHECK(cpus <= MAX_CPUS);
    start_together(cpus);
    for (u32 index = 0; index < WRITES; index++)
        write_one(&log[cpu][index], &random);
    if (!finished_last(cpus))
        return;
    for (cpu = 0; cpu < cpus; cpu++) {
        for (struct entry *entry = log[cpu]; entry < log[cpu] + WRITES; entry++) {
            print_hex(entry, offsetof(struct entry, bytes) + entry->size);
            print(" ");
        }
        print("\n");
    }
    print_hex(arena.target, sizeof arena.target);
    print("\n");
    exit(0);
}
