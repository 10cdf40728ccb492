/* A relay that queues packets for its clients, and now and then damages one. docs/tutorial.md finds out why. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifndef TICKS
#define TICKS 60
#endif

enum { CLIENTS = 4, QUEUE = 4, TIMERS = 16, IDLE_TICKS = 6, BLOCK_SIZE = 64 };
enum kind { FREE, SESSION, PACKET };

struct block {
    enum kind kind;
    struct block *next;
};

struct session {
    enum kind kind;
    unsigned packets;
    const char *client;
    bool idle;
};

struct packet {
    enum kind kind;
    uint32_t sum;
    char text[24];
};

static struct block *free_blocks;
static char *heap_top = (char *)0x800000;
static struct session *sessions[CLIENTS];
static struct packet *queue[QUEUE];
static struct { struct session *session; unsigned due; } timers[TIMERS];
static unsigned now;

static inline __attribute__((always_inline)) void out(uint16_t port, uint8_t byte) {
    __asm__ volatile("outb %0, %1" : : "a"(byte), "d"(port));
}

static inline __attribute__((always_inline)) void print(const char *text) {
    while (*text)
        out(0x3f8, *text++);
}

void *block_alloc(enum kind kind) {
    struct block *block = free_blocks;
    if (block) {
        free_blocks = block->next;
    } else {
        block = (struct block *)heap_top;
        heap_top += BLOCK_SIZE;
    }
    block->kind = kind;
    return block;
}

void block_free(void *block) {
    *(struct block *)block = (struct block){FREE, free_blocks};
    free_blocks = block;
}

static inline __attribute__((always_inline)) void timer_start(struct session *session) {
    unsigned slot = 0;
    while (slot < TIMERS - 1 && timers[slot].session)
        slot++;
    timers[slot].session = session;
    timers[slot].due = now + IDLE_TICKS;
}

void timer_cancel(struct session *session) {
    for (unsigned slot = 0; slot < TIMERS; slot++)
        if (timers[slot].session == session)
            timers[slot].session = NULL;
}

void session_idle(struct session *session) {
    session->idle = true;
}

struct session *session_open(const char *client) {
    struct session *session = block_alloc(SESSION);
    *session = (struct session){SESSION, 0, client, false};
    timer_start(session);
    return session;
}

void session_close(struct session *session) {
    timer_cancel(session);
    block_free(session);
}

void session_reset(struct session *session) {
    session->packets = 0;
    block_free(session);
}

static inline __attribute__((always_inline)) uint32_t checksum(const struct packet *packet) {
    uint32_t sum = 0;
    for (size_t i = 0; i < sizeof packet->text; i++)
        sum = sum * 31 + (unsigned char)packet->text[i];
    return sum;
}

struct packet *packet_receive(struct session *session) {
    static const char text[] = "the quick brown fox ran";
    struct packet *packet = block_alloc(PACKET);
    for (size_t i = 0; i < sizeof text; i++)
        packet->text[i] = text[i];
    packet->sum = checksum(packet);
    session->packets++;
    return packet;
}

/* False if the packet was damaged while it waited. */
bool packet_send(struct packet *packet) {
    bool is_intact = packet->sum == checksum(packet);
    block_free(packet);
    return is_intact;
}

void entry(void) {
    static const char *const clients[CLIENTS] = {"amber", "birch", "cedar", "dune"};
    unsigned damaged = 0;
    for (now = 0; now < TICKS; now++) {
        unsigned client = now * 7 / 3 % CLIENTS;
        struct session **session = &sessions[client];
        struct packet **waiting = &queue[now % QUEUE];
        if (*waiting && !packet_send(*waiting))
            damaged++;
        if (!*session)
            *session = session_open(clients[client]);
        *waiting = packet_receive(*session);
        if (now % 29 == 17) {
            session_reset(*session);
            *session = NULL;
        } else if ((*session)->idle || (*session)->packets == 3) {
            session_close(*session);
            *session = NULL;
        }
        for (unsigned slot = 0; slot < TIMERS; slot++) {
            if (timers[slot].session && timers[slot].due == now) {
                session_idle(timers[slot].session);
                timers[slot].session = NULL;
            }
        }
    }
    print(damaged ? "relay: a packet was damaged\n" : "relay: all packets were intact\n");
    out(0xf4, damaged > 0);
}
