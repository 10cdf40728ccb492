/* Code that an optimiser inlines, folds and moves. The guest counts its calls, and comments say which lines run. */
#include "guest.h"

static volatile u64 calls, total, sink, zero;

static inline u64 tally(u64 step)
{
    calls++;
    total += step;
    return step * 3;
}

/* Leaves no instruction of its own, so its call is marked where two ways meet. */
static inline u64 same(u64 value) { return value; }

PROBED static u64 every_third(u64 rounds)
{
    u64 sum = tally(rounds);
    for (u64 round = 0; round < rounds; round++) {
        if (round % 3 == 0) {
            sum += tally(round);
            sum = same(sum);
        }
        sink = sum;
    }
    return sum;
}

PROBED static double spoils(long a, long b, long c, long d, long e, long f, volatile long seventh, double factor)
{
    seventh += a + b + c + d + e + f;
    return factor * seventh;
}

PROBED static u64 guarded(u64 flag, u64 value)
{
    u64 result = value; /* runs */
    for (u64 round = 0; round < value; round++) {
        if (flag)                    /* runs */
            sink = value * value + 7; /* never runs */
        result += sink; /* runs */
    }
    if (result == 12345) {
        sink = 1;  /* never runs */
        return 99; /* never runs */
    }
    return result; /* has no row in the line table at -O2 */
}

void entry(void)
{
    every_third(10);
    tally(1000);
    CHECK(spoils(1, 2, 3, 4, 5, 6, 70, 0.5) == 45.5);
    guarded(zero, 5);
    report("calls", calls);
    report("total", total);
    exit(0);
}
