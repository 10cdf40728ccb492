/* Passes good and bad pointers to `visit`, and reports the sum of the lengths behind the good ones. */
#include "guest.h"

struct node {
    u64 len;
    struct node *next;
    const char *path;
    char name[16];
    short delta;
};

PROBED void visit(struct node *p) { asm volatile("nopl 0x100(%0)" : : "r"(p) : "memory"); }

static char long_path[100];
static struct node last = { 3, NULL, "caf\xe9 \\x5c", "sixteen letters!", -3 };
static struct node middle = { 20, &last, long_path, "middle", 2 };
static struct node stray = { 100, (struct node *)(1ul << 40), NULL, "", 0 };

void entry(void)
{
    struct node first = { 4000, &middle, "/etc/motd", "first", 1 };
    struct node *good[] = { &first, &middle, &last, &stray };
    /* The last lies in the guard page below this stack of a mebibyte. */
    u64 bad[] = { 0, 1ul << 40, 1ul << 60, UNCLAIMED_MMIO, -8ul, ((u64)&first & -PAGE) - (1 << 20) + 64 }, sum = 0;
    memset(long_path, 'x', sizeof long_path - 1);
    for (int round = 0; round < 3; round++) {
        for (u32 index = 0; index < COUNT(good); index++) {
            visit(good[index]);
            sum += good[index]->len++;
        }
        for (u32 index = 0; index < COUNT(bad); index++)
            visit((struct node *)bad[index]);
    }
    report("sum", sum);
    exit(0);
}
