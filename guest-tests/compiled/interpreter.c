/* What compilers make of ordinary code: a jump table, tail calls, a cold part and a call that never returns. */
#include "guest.h"

static u64 calls;

PROBED __attribute__((cold)) static void rare(u64 value) { report("rare", value); }
PROBED static u64 mix(u64 value) { return calls++, value * 0x9e3779b97f4a7c15 >> 7; }
PROBED static u64 mix_twice(u64 value) { return mix(mix(value)); }
PROBED static u64 through(u64 (*function)(u64), u64 value) { return function(value + 1); }

PROBED u64 interpret(const u8 *code, u64 value)
{
    for (;; code++) {
        switch (*code) {
        case 0: return mix(value);
        case 1: value += code[1]; /* fall through */
        case 2: value ^= value >> 3; break;
        case 3: value = mix_twice(value); break;
        case 4: value = value & 1 ? value * 3 + 1 : value / 2; break;
        case 5: value = through(value & 2 ? mix : mix_twice, value); break;
        case 6: rare(value); value--; break;
        case 7: value = interpret((const u8 *)"\2\4", value); break;
        case 8: exit(3);
        default: value += 100;
        }
    }
}

void entry(void)
{
    for (u64 seed = 0; seed < 3; seed++)
        report_nth("result", seed, interpret((const u8 *)"\1\2\3\4\5\11\4\5\7\1\4\6", seed));
    report("calls", calls);
    exit(0);
}
