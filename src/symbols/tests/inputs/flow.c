/* Every instruction here can be reached. */
#define KEEP __attribute__((noipa))
volatile int sink;

KEEP __attribute__((noreturn)) void halt(void) { for (;;) sink = 0; }
KEEP __attribute__((noreturn, cold)) void die(int code) { sink = code; halt(); }
KEEP __attribute__((cold)) void warn(int code) { sink = code; }
KEEP void work(int code) { sink = code; }
void (*volatile handlers[4])(int) = { work, warn, work, warn };

#define CASES(n) \
    case 0: work(n); break; case 1: sink += n; break; case 2: sink ^= n + 2; case 3: sink *= n + 3; break; \
    case 4: work(sink); work(n); break; case 5: warn(n); sink--; break; case 7: sink <<= n; break;

KEEP void dense(int which) { switch (which) { CASES(1) default: die(which); } }
KEEP void unchecked(unsigned which) { switch (which) { CASES(2) default: __builtin_unreachable(); } }
KEEP void nested(const unsigned char *program) {
    for (;;)
        switch (*program++) {
        CASES(3)
        case 8: switch (*program++) { CASES(4) } break;
        case 9: switch (*program++ - 3) { CASES(5) case 8: return; } break;
        }
}
KEEP void threaded(const unsigned char *program) {
    static const void *const labels[] = { &&add, &&call, &&end };
    goto *labels[*program++];
add: sink++; goto *labels[*program++];
call: work(1); goto *labels[*program++];
end: sink = 0;
}
KEEP void dispatch(int which) { handlers[which](which); }
KEEP int checked(int value) {
    if (value < 0) { warn(value); work(2); die(3); }
    work(value);
    return value;
}
void _start(void) { halt(); }
