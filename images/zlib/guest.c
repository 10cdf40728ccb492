/* Each vCPU compresses a text with zlib and restores it: vCPU 0 at the fastest level, the others at the best. */
#include <stddef.h>
#include <stdint.h>
#include <zlib.h>

#define MAX_CPUS 8
#define MAX_TEXT (1 << 20)

extern const Bytef text[], text_end[];
asm(".pushsection .rodata; text: .incbin \"" TEXT "\"; text_end: .popsection");

static void out(uint16_t port, uint8_t byte) { asm volatile("out %0, %1" : : "a"(byte), "d"(port)); }

static void print(const char *string)
{
    while (*string)
        out(0x3f8, *string++);
}

static void print_number(uLong number)
{
    if (number >= 10)
        print_number(number / 10);
    out(0x3f8, '0' + number % 10);
}

static void require(int condition, const char *complaint)
{
    if (!condition) {
        print(complaint);
        out(0xf4, 1);
    }
}

/* What libz.a needs from a C library. */

void *malloc(size_t size)
{
    static _Alignas(16) char heap[MAX_CPUS << 19];
    static size_t used;
    size_t start = __atomic_fetch_add(&used, (size + 15) & -16, __ATOMIC_RELAXED);
    return start + size <= sizeof heap ? heap + start : NULL;
}

void free(void *block) { (void)block; }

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

void __stack_chk_fail(void) { require(0, "the stack was overwritten\n"); }

/* The program. */

static struct job {
    Bytef packed[MAX_TEXT], restored[MAX_TEXT];
    uLongf packed_length, restored_length;
    uLong checksum;
} jobs[MAX_CPUS];

static void round_trip(struct job *job, int level)
{
    uLong length = text_end - text;
    job->packed_length = job->restored_length = MAX_TEXT;
    require(compress2(job->packed, &job->packed_length, text, length, level) == Z_OK, "cannot compress\n");
    require(uncompress(job->restored, &job->restored_length, job->packed, job->packed_length) == Z_OK,
            "cannot restore\n");

    require(job->restored_length == length, "the length has changed\n");
    for (uLong i = 0; i < length; i++)
        require(job->restored[i] == text[i], "the text has changed\n");
    job->checksum = crc32(0, job->restored, length);
}

void entry(unsigned cpu, unsigned cpus)
{
    static unsigned finished;
    require(cpus <= MAX_CPUS, "too many vCPUs\n");
    round_trip(&jobs[cpu], cpu == 0 ? Z_BEST_SPEED : Z_BEST_COMPRESSION);
    if (__atomic_add_fetch(&finished, 1, __ATOMIC_ACQ_REL) < cpus)
        return;

    for (struct job *job = jobs; job < jobs + cpus; job++) {
        print_number(job->restored_length);
        print(" bytes packed into ");
        print_number(job->packed_length);
        print(" and restored, CRC-32 ");
        print_number(job->checksum);
        print("\n");
    }
    out(0xf4, 0);
}
