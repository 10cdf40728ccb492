// Names and values follow the rules of calls.c.
#define KEEP __attribute__((noipa))
volatile long sink;

namespace shapes {
struct Empty {};
struct Owner {
    long a;
    ~Owner() { sink = 0; }
};
struct Plain {
    long a;
    Plain(long value) __attribute__((always_inline)) : a(value) {}
    long method(int v2) const;
};
KEEP long Plain::method(int v2) const { return sink = v2, 77; }
KEEP int area(int v1) { return sink = v1, 77; }
KEEP int area(int v1, long v2) { return sink = v1 + v2, 77; }
KEEP Owner owners(Owner v1, Empty, Plain v3) { return sink = v1.a + v3.a, Owner{ 77 }; }
template <class... T> KEEP long pack(int v1, T... rest) { return sink = (v1 + ... + rest), 77; }
}

extern "C" KEEP void run() {
    using namespace shapes;
    area(1);
    area(1, 2);
    Plain(1).method(2);
    owners(Owner{ 1 }, Empty{}, Plain(3));
    pack(1, 2L);
    for (;;)
        asm volatile("syscall" : : "a"(60), "D"(0));
}
asm(".text\n.globl _start\n_start: xor %ebp, %ebp\ncall run\n");
