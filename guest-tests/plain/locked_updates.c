/* All vCPUs update shared counters with locked instructions. One set of counters lies on the code's own page. */
#include "guest.h"

struct counters {
    u64 incremented, added, exchanged;
};

struct counters far_counters;
extern struct counters near_counters;
void update(struct counters *);

IN_WRITABLE_TEXT(FUNCTION(update, SITE(locked_increment) "lock incq (%rdi)\n"
                                  "mov $1, %eax\n"
                                  SITE(locked_add) "lock xadd %rax, 8(%rdi)\n"
                                  "1: mov 16(%rdi), %rax; lea 1(%rax), %rdx\n"
                                  SITE(locked_exchange) "lock cmpxchg %rdx, 16(%rdi); jne 1b\n"
                                  "ret")
                 ".balign 64\n" SITE(near_counters) ".quad 0, 0, 0");

static struct counters *volatile counters;

void entry(u32 cpu, u32 cpus)
{
    const u64 rounds = SCALED(1000);
    if (cpu == 0)
        counters = read_byte() == 'n' ? &near_counters : &far_counters;
    start_together(cpus);
    for (u64 round = 0; round < rounds; round++)
        update(counters);

    if (!finished_last(cpus))
        return;
    CHECK(counters->incremented == rounds * cpus);
    CHECK(counters->added == rounds * cpus);
    CHECK(counters->exchanged == rounds * cpus);
    report("updates", rounds * cpus);
    exit(0);
}
