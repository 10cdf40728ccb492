/* What every test guest has: ports, printing, checks, and named places for probes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

#define PAGE 4096
#define PAGE_ALIGNED __attribute__((aligned(PAGE)))
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define SERIAL 0x3f8
#define EXIT_PORT 0xf4
/* Neither RAM nor a device. */
#define UNCLAIMED_MMIO 0xe0000000ul

/* `count` at full scale, and never less than 1. */
#define SCALED(count) (((count) * SCALE + 99) / 100)

/* A function that exists once, and is really called, with the standard registers. */
#define PROBED __attribute__((noipa))

/* In inline assembly, names the next instruction. The function around it must be PROBED. */
#define SITE(name) ".globl " #name "\n" #name ": "

/* The text of a macro's value, for assembly. */
#define TEXT(value) #value
#define EXPANDED(value) TEXT(value)

/* Defines a function in assembly. */
#define FUNCTION(name, body) ".type " #name ", @function\n" SITE(name) body "\n.size " #name ", . - " #name "\n"
#define IN_TEXT(source) asm(".pushsection .text\n" source "\n.popsection")
#define IN_WRITABLE_TEXT(source) asm(".pushsection .mixed, \"ax\"\n" source "\n.popsection")

/* Ends the run with code 1 unless `condition` holds. */
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

static inline void out8(u16 port, u8 value) { asm volatile("out %0, %1" : : "a"(value), "d"(port)); }
static inline void out16(u16 port, u16 value) { asm volatile("out %0, %1" : : "a"(value), "d"(port)); }
static inline void out32(u16 port, u32 value) { asm volatile("out %0, %1" : : "a"(value), "d"(port) : "memory"); }

static inline u8 in8(u16 port)
{
    u8 value;
    asm volatile("in %1, %0" : "=a"(value) : "d"(port));
    return value;
}

static inline u32 in32(u16 port)
{
    u32 value;
    asm volatile("in %1, %0" : "=a"(value) : "d"(port));
    return value;
}

static inline u32 atomic_add(volatile u32 *counter, u32 step)
{
    return __atomic_add_fetch(counter, step, __ATOMIC_SEQ_CST);
}

void print(const char *text);
void print_bytes(const void *bytes, size_t length);
/* Prints the line "NAME=0xVALUE". */
void report(const char *name, u64 value);
/* Prints the line "NAME.INDEX=0xVALUE", for an index below 100. */
void report_nth(const char *name, u32 index, u64 value);

bool has_input(void);
u8 read_byte(void);

_Noreturn void exit(int code);
_Noreturn void fail(const char *file, int line, const char *condition);
/* Ends the run with code 77, which the harness shows as a skipped test. */
_Noreturn void skip(const char *reason);

/* Sets IF, if the ring allows. Under Bochs, the host cannot interrupt a guest that spins with IF clear. */
void allow_preemption(void);
/* Returns once all vCPUs have called it. */
void start_together(u32 cpus);
/* Whether the caller is the last vCPU to call it. */
bool finished_last(u32 cpus);

void *memcpy(void *to, const void *from, size_t length);
void *memset(void *to, int byte, size_t length);
int memcmp(const void *left, const void *right, size_t length);

/* Returns sum + step. Its first instruction leaves that in rax. */
size_t bump(size_t sum, size_t step);

/* What `bump` makes of the steps 1 to `count`. */
static inline size_t sum_up_to(size_t count) { return count * (count + 1) / 2; }
