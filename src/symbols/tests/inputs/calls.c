/* Each argument, or its first member, has the number in its name, and each result is 77.
 * One whose name starts with `u` may be reported as unavailable; so may the result of a function named `u_`. */
#define KEEP __attribute__((noipa))
volatile long sink;
volatile double fsink;

struct small { int a, b; };
struct pair { long a, b; };
struct mixed { double a; long b; };
struct floats { float a, b; };
struct big { long a, b, c; };
struct __attribute__((packed)) packed { char a; int b; };
enum colour { RED = 3 };

KEEP int integers(char v1, short v2, enum colour v3, long v4, void *v5, unsigned char v6, char v7, long v8) {
    sink = v1 + v2 + v3 + v4 + (long)v5 + v6 + v7 + v8;
    return 77;
}
KEEP double reals(float v1, int v2, double v3, long v4) {
    fsink = v1 + v2 + v3 + v4;
    return 77;
}
KEEP float many_reals(double v1, double v2, double v3, double v4, double v5, double v6, double v7, double v8, float v9, int v10) {
    fsink = v1 + v2 + v3 + v4 + v5 + v6 + v7 + v8 + v9 + v10;
    return 77;
}
KEEP struct big hidden(int v1, struct big v2, int v3, struct big v4) { return (struct big){ 77, v1 + v2.c, v3 + v4.b }; }
KEEP struct small records(struct small v1, struct pair v2, struct mixed v3, struct floats v4, int v5, struct pair v6, int v7) {
    fsink = v1.b + v2.b + v3.a + v4.b + v5 + v6.b + v7;
    return (struct small){ 77, 0 };
}
KEEP struct pair two_registers(struct packed v1, int v2) { return (struct pair){ 77, v1.b + v2 }; }
KEEP void unused(int v1, int v2, register int v3) { sink = v3; }
KEEP void variadic(int v1, ...) { sink = v1; }
KEEP void wide(int v1, __int128 v2, int v3) { sink = v1 + v2 + v3; }
KEEP void extended(long double u1, int v2) { fsink = u1 + v2; }
KEEP __attribute__((ms_abi)) long windows(long v1, long v2) {
    sink = v1 + v2;
    return 77;
}
KEEP void old_style(u1, v2) float u1; int v2; { fsink = u1 + v2; }

static __attribute__((noinline)) int u_cloned(int u1, int u2, int u3) {
    sink = u2 * u3 + sink;
    return 77;
}
/* Both inlined and kept, so that its parameters are described in two places. */
inline long twice(long v1, long v2) {
    sink = v1 - v2;
    return 77;
}
extern long twice(long, long);
long (*volatile through_pointer)(long, long) = twice;

KEEP void with_array(int v16) {
    volatile char array[v16];
    array[0] = 1;
    unused(1, 2, 3);
}
KEEP void tail(int v1) { unused(v1, 2, 3); }
KEEP void recurse(int v1) {
    if (sink-- > 0)
        recurse(v1);
    sink += v1;
}
KEEP __attribute__((noreturn)) void quit(void) {
    for (;;)
        __asm__ volatile("syscall" : : "a"(60), "D"(0));
}

KEEP void run(void) {
    integers(1, 2, RED, 4, (void *)5, 6, 7, 8);
    reals(1, 2, 3, 4);
    many_reals(1, 2, 3, 4, 5, 6, 7, 8, 9, 10);
    hidden(1, (struct big){ 2 }, 3, (struct big){ 4 });
    records((struct small){ 1 }, (struct pair){ 2 }, (struct mixed){ 3 }, (struct floats){ 4 }, 5, (struct pair){ 6 }, 7);
    two_registers((struct packed){ 1 }, 2);
    variadic(1, 2.0);
    wide(1, 2, 3);
    extended(1, 2);
    windows(1, 2);
    old_style(1.0, 2);
    sink = 3;
    u_cloned(1, 2, sink);
    through_pointer(1, 2);
    twice(1, 2);
    with_array(16);
    tail(1);
    sink = 3;
    recurse(1);
    quit();
}
__asm__(".text\n.globl _start\n_start: xor %ebp, %ebp\ncall run\n");
