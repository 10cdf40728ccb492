#include "guest.h"

#define LINE_STATUS (SERIAL + 5)
#define DATA_READY 1

void print_bytes(const void *bytes, size_t length)
{
    for (const u8 *byte = bytes; length--; byte++)
        out8(SERIAL, *byte);
}

void print(const char *text)
{
    while (*text)
        out8(SERIAL, *text++);
}

static void print_decimal(u32 number)
{
    if (number >= 10)
        print_decimal(number / 10);
    out8(SERIAL, '0' + number % 10);
}

static void print_hex(u64 number)
{
    if (number >= 16)
        print_hex(number >> 4);
    out8(SERIAL, "0123456789abcdef"[number & 15]);
}

void report(const char *name, u64 value)
{
    print(name);
    print("=0x");
    print_hex(value);
    print("\n");
}

void report_nth(const char *name, u32 index, u64 value)
{
    print(name);
    print(".");
    print_decimal(index);
    report("", value);
}

bool has_input(void) { return in8(LINE_STATUS) & DATA_READY; }

u8 read_byte(void)
{
    while (!has_input())
        asm volatile("pause");
    return in8(SERIAL);
}

void exit(int code)
{
    for (;;)
        out8(EXIT_PORT, code);
}

void fail(const char *file, int line, const char *condition)
{
    print(file);
    print(":");
    print_decimal(line);
    print(": failed: ");
    print(condition);
    print("\n");
    exit(1);
}

void skip(const char *reason)
{
    print(reason);
    exit(77);
}

PROBED void allow_preemption(void)
{
    size_t flags;
    asm volatile("pushf; pop %0; or $0x200, %0; push %0; popf" : "=r"(flags) : : "cc");
}

void start_together(u32 cpus)
{
    static volatile u32 arrived;
    allow_preemption();
    atomic_add(&arrived, 1);
    while (arrived < cpus)
        asm volatile("pause");
}

bool finished_last(u32 cpus)
{
    static volatile u32 finished;
    return atomic_add(&finished, 1) == cpus;
}

void *memcpy(void *to, const void *from, size_t length)
{
    void *next = to;
    asm volatile("rep movsb" : "+D"(next), "+S"(from), "+c"(length) : : "memory");
    return to;
}

void *memset(void *to, int byte, size_t length)
{
    void *next = to;
    asm volatile("rep stosb" : "+D"(next), "+c"(length) : "a"(byte) : "memory");
    return to;
}

int memcmp(const void *left, const void *right, size_t length)
{
    for (const u8 *a = left, *b = right; length--; a++, b++)
        if (*a != *b)
            return *a - *b;
    return 0;
}
