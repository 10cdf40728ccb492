/* The guest of `guestflow demo`: every vCPU serves a few requests from one shared heap. */
#include <stddef.h>
#include <stdint.h>

#define FUNCTION __attribute__((noipa))

enum kind { PING, READ, WRITE };

struct request {
    enum kind kind;
    const char *client;
    size_t length;
};

static unsigned char heap[1 << 20];
size_t heap_used;
static unsigned finished;

static void out(uint16_t port, uint8_t byte) { __asm__ volatile("outb %0, %1" : : "a"(byte), "d"(port)); }

FUNCTION void *heap_alloc(size_t size, const char *owner) {
    (void)owner;
    return heap + __atomic_fetch_add(&heap_used, (size + 15) & ~15ul, __ATOMIC_RELAXED);
}

FUNCTION uint32_t checksum(const char *text) {
    uint32_t sum = 0;
    for (; *text; text++) {
        if (*text == '-')
            continue;
        sum = sum * 31 + (unsigned char)*text;
    }
    return sum;
}

FUNCTION int serve(const struct request *request) {
    if (request->kind == PING)
        return 0;
    uint32_t *buffer = heap_alloc(request->length, request->client);
    *buffer = checksum(request->client);
    return (int)request->length;
}

void _start(unsigned cpu, unsigned cpu_count) {
    static const char *const clients[] = {"net-rx", "disk", "console", "net-tx", "log"};
    for (unsigned i = 0; i < 12; i++) {
        struct request request = {i % 3, clients[(i + cpu) % 5], 16ul << (i * 5 + cpu) % 9};
        serve(&request);
    }
    if (__atomic_add_fetch(&finished, 1, __ATOMIC_ACQ_REL) == cpu_count) {
        for (const char *text = "guest: all requests served\n"; *text; text++)
            out(0x3f8, *text);
        out(0xf4, 0);
    }
}
