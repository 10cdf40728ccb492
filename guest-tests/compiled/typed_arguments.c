/* Calls functions whose parameters and results have every kind of type that a capture can show. */
#include "guest.h"

enum colour { RED, GREEN = 5 };
struct request { u8 tag; struct { u16 flags; u32 len; } hdr; int delta : 5; char name[8]; struct request *next; };

static volatile double sink;

PROBED static double scale(int count, const char *label, double factor, float half, enum colour colour, u8 ch)
{
    sink = *label + colour + ch;
    return count * factor + half;
}

PROBED static long on_stack(long a, long b, long c, long d, long e, long f, short seventh) { return a + b + c + d + e + f + seventh; }
PROBED static void fill(struct request *req, u32 *out) { *out = req->hdr.len++; }

__attribute__((always_inline)) static inline void inlined(struct request *req, u32 *out)
{
    fill(req, out);
    sink = 1;
}

PROBED static void outer(struct request *req, u32 *out)
{
    inlined(req, out);
    sink = 2;
}

void entry(void)
{
    static struct request last = {.name = "last"}, first = {1, {2, 300}, -7, "first", &last};
    u32 length;
    sink = scale(-3, "label", 2.5, 0.1f, GREEN, 200);
    sink = on_stack(1, 2, 3, 4, 5, 6, -70);
    outer(&first, &length);
    exit(0);
}
