/*
 * The work of every contender: each vCPU calls `work` CALLS times, with a pointer to a random slot and a count.
 * -DBREAKPOINT starts it with an int3, -DTRAMPOLINE with a hand-written logger, and -DIDLE leaves it uncalled.
 * With -DSTORE it first writes `watched`, with -DPORT a port, and with -DMMIO a device's address.
 * -DSITES spreads the calls over 100 copies of it. With -DIDLERS, vCPU 0 goes from ring 0 to 3, and the others only wait.
 */
typedef unsigned long u64;

#if defined BREAKPOINT
#define PREFIX "int3"
#elif defined TRAMPOLINE
#define PREFIX "jmp logger; back:"
#elif defined STORE
#define PREFIX "mov %rsi, watched(%rip)"
#elif defined PORT
#define PREFIX "out %al, $0x80"
#elif defined MMIO
#define PREFIX "mov $0xe0000000, %eax; mov %esi, (%rax)"
#else
#define PREFIX ""
#endif

u64 work(u64 *slot, u64 count);
asm(".text; .balign 16; .globl work; .type work, @function; work:" PREFIX "\n"
    "lea 0x100(%rdi, %rsi), %rax; ret; .size work, . - work");

#ifdef SITES
asm(".altmacro; .macro copy n; .balign 16; .type work\\n, @function; work\\n: lea 0x100(%rdi, %rsi), %rax; ret\n"
    ".size work\\n, . - work\\n; .endm; .set n, 1; .rept 99; copy %n; .set n, n + 1; .endr; .noaltmacro");
#define work(slot, count) ((__typeof__(&work))((char *)work + 16 * (count % 100)))(slot, count)
#endif

/* The time and two registers go to a ring that nobody reads. */
u64 logged, ring[4 * 4096];
#ifdef TRAMPOLINE
asm("logger: lea -128(%rsp), %rsp; push %rax; push %rdx; push %rcx; lahf; seto %al; push %rax\n"
    "mov logged(%rip), %rcx; incq logged(%rip); and $4095, %ecx; shl $5, %ecx\n"
    "rdtsc; mov %eax, ring(%rcx); mov %edx, ring+4(%rcx); mov %rdi, ring+8(%rcx); mov %rsi, ring+16(%rcx)\n"
    "pop %rax; add $0x7f, %al; sahf; pop %rcx; pop %rdx; pop %rax; lea 128(%rsp), %rsp; jmp back");
#endif

/* On a page of its own. */
struct { u64 value; } __attribute__((aligned(4096))) watched;

static u64 slots[1 << 14];
static unsigned finished;

void entry(unsigned cpu, unsigned cpus)
{
#ifdef IDLERS
    while (cpu > 0)
        asm volatile("sti; hlt");
    cpus = 1;
    asm volatile("mov %%rsp, %%rax; push $0x1b; push %%rax; push $0x3002; push $0x23; push $1f; iretq; 1:" : : : "rax");
#endif
    unsigned random = cpu;
    char is_wrong = 0;
    for (u64 count = 0; count < CALLS; count++) {
        random = random * 1664525 + 1013904223;
        u64 *slot = &slots[random >> 18];
#ifdef IDLE
        *(volatile u64 *)slot += count;
#else
        is_wrong |= work(slot, count) != (u64)slot + count + 0x100;
#endif
    }
#ifdef TRAMPOLINE
    is_wrong |= logged != CALLS;
#endif
    if (__atomic_add_fetch(&finished, 1, __ATOMIC_SEQ_CST) == cpus)
        asm volatile("out %0, $0xf4" : : "a"(is_wrong));
}
