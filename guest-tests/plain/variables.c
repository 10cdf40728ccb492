/* Walks a global table of structs, for captures by name. */
#include "guest.h"

enum state { UNUSED, RUNNING = 3 };
struct proc { int pid; char name[8]; enum state state; struct proc *next; void (*wake)(struct proc *); short times[2]; };

PROBED static void wake(struct proc *q) { q->state = RUNNING; }

struct { u32 count; struct proc proc[2]; } ptable = {2, {
    {1, "init", UNUSED, &ptable.proc[1], wake, {-1, 2}},
    {2, "\x1b[2J", UNUSED, NULL, wake, {3, 4}},
}};
u64 ticks;

PROBED static long advance(long start)
{
    long position = start * 2;
    asm volatile(SITE(adds) "add $0x1000, %0" : "+r"(position));
    return position * 3;
}

void entry(void)
{
    CHECK(advance(21) == (42 + 0x1000) * 3);
    for (struct proc *q = ptable.proc; q; q = q->next, ticks++)
        q->wake(q);
    report("second", (u64)&ptable.proc[1]);
    exit(0);
}
