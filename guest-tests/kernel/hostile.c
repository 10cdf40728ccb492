/* Misbehaves in ways that follow from a seed on the serial port, and carries on after every exception. */
#include "kernel.h"

#define ARENA_SIZE 256

extern u8 arena[];
IN_WRITABLE_TEXT(FUNCTION(arena, ".skip 255, 0x90; ret"));

static u64 state;

static u64 random(void)
{
    state = state * 6364136223846793005 + 1442695040888963407;
    return state ^ state >> 29;
}

static void run_random_code(void)
{
    u8 *start = arena + random() % (ARENA_SIZE - 16);
    for (int i = 0; i < 2; i++)
        ((volatile u64 *)start)[i] = random();
    ((void (*)(u64, u64))start)(random(), (u64)arena);
}

static void run_random_code_in_ring3(void) { run_in_ring3(run_random_code); }

static void use_random_port(void)
{
    static const u16 bases[] = {0x20, 0x40, 0x60, 0x80, 0xa0, 0xe0, SERIAL, 0x510, 0x600, 0xcf8};
    u16 port = random() % 4 ? bases[random() % COUNT(bases)] + random() % 16 : random();
    u64 count = random() % 64, buffer = 0x300000;
    switch (random() % 4) {
    case 0:
        out8(port, random());
        break;
    case 1:
        asm volatile("out %0, %1" : : "a"((u32)random()), "d"(port));
        break;
    case 2:
        asm volatile("rep insw" : "+D"(buffer), "+c"(count) : "d"(port) : "memory");
        break;
    default:
        in8(port);
    }
}

static void use_random_mmio(void)
{
    volatile u64 *address = (u64 *)((random() % 2 ? UNCLAIMED_MMIO : 0xfee00000) + random() % PAGE);
    *address ^= random();
}

static void tangle_page_tables(void)
{
    u64 slot = 1 + random() % 255;
    root_table[slot] = random() % 2 ? (u64)root_table | OPEN : random();
    u64 looping = slot << 39 | slot << 30 | slot << 21 | slot << 12;
    bump(looping, random());
    *(volatile u64 *)(looping + 8 * (1 + random() % 511)) = random();
}

static void flood_serial(void)
{
    const void *bytes = root_table;
    u64 count = 256;
    asm volatile("rep outsb" : "+S"(bytes), "+c"(count) : "d"(SERIAL));
}

static void misbehave(void)
{
    static void (*const deeds[])(void) = {run_random_code_in_ring3, run_random_code_in_ring3, run_random_code,
                                          use_random_port, use_random_port, use_random_mmio,
                                          tangle_page_tables, flood_serial};
    for (;;) {
        bump(random(), random());
        deeds[random() % COUNT(deeds)]();
    }
}

static void start_again(struct frame *frame)
{
    static u64 stack[512];
    *frame = (struct frame){
        .rip = (u64)misbehave, .cs = KERNEL_CODE, .rflags = 2, .rsp = (u64)(stack + COUNT(stack)), .ss = KERNEL_DATA};
}

void kernel_main(void)
{
    for (int i = 0; i < 8; i++)
        state = state << 8 | read_byte();
    for (int vector = 0; vector < VECTORS; vector++)
        handlers[vector] = start_again;
    misbehave();
}
