/* Passes awkward numbers by a row of sites, and counts for each how often its condition holds. */
#include "guest.h"

typedef int64_t i64;

u32 limit = 0x80000000;

/* C's own arithmetic, beside the same condition as the probe has it. */
#define CONDITIONS(X) \
    X(0, "rdi > rsi", a > b) \
    X(1, "i64(rdi) <= i64(rsi)", (i64)a <= (i64)b) \
    X(2, "i32(edi) < 0 && sil != 0", (int)a < 0 && (u8)b != 0) \
    X(3, "!rdi || (rsi & 0x100)", !a || (b & 0x100)) \
    X(4, "(rdi - rsi) * 3 >> 62 == 1", (a - b) * 3 >> 62 == 1) \
    X(5, "i64(rdi) >> 60 == -1", (i64)a >> 60 == -1) \
    X(6, "rdi % 7 == rsi / 5 % 7", a % 7 == b / 5 % 7) \
    X(7, "i16(di) % 3 == -1", (int16_t)a % 3 == -1) \
    X(8, "(~rdx ^ -rcx) << 3 >= (rdi | rsi) + (rdx + rcx)", (~b ^ -a) << 3 >= (a | b) + (b + a)) \
    X(9, "edi >= u32[limit]", (u32)a >= limit) \
    X(10, "dh == cl", (u8)(b >> 8) == (u8)a) \
    X(11, "rsi && rdi / rsi == 1", b && a / b == 1) \
    X(12, "rdi & 1 ? rsi > 2 : rsi == 0", a & 1 ? b > 2 : b == 0)

#define DEFINE(number, text, holds) \
    void site_##number(u64, u64, u64, u64); \
    IN_TEXT(FUNCTION(site_##number, "mov $0, %eax; ret"));
CONDITIONS(DEFINE)

static const u64 numbers[] = {0, 1, 2, 0xff, 0x100, 0x101, 0x8001, 0x7fffffff, 0x80000000, 1ul << 62, 1ul << 63, -2, -1};
static u64 counts[16];

void entry(void)
{
    for (size_t i = 0; i < COUNT(numbers) * COUNT(numbers); i++) {
        u64 a = numbers[i / COUNT(numbers)], b = numbers[i % COUNT(numbers)];
#define VISIT(number, text, holds) \
    site_##number(a, b, b, a); \
    counts[number] += (holds) != 0;
        CONDITIONS(VISIT)
    }
#define REPORT(number, text, holds) report_nth("holds", number, counts[number]);
    CONDITIONS(REPORT)
    report("visits", COUNT(numbers) * COUNT(numbers));
    exit(0);
}
