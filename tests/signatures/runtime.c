/* Starts a generated program and prints what it reports. One image runs as a guest and, for GDB, as a Linux process. */
typedef unsigned long long u64;
void run(void);

static char text[1 << 18];
static unsigned long length;
char stack[1 << 18] __attribute__((aligned(64)));

static void hex(u64 number, char end) {
    int shift = 60;
    while (shift && !(number >> shift))
        shift -= 4;
    for (; shift >= 0; shift -= 4)
        text[length++] = "0123456789abcdef"[number >> shift & 15];
    text[length++] = end;
}

void report(unsigned id, u64 bits) { hex(id, ' '), hex(bits, '\n'); }
void escape(const void *pointer) { (void)pointer; }
void rust_eh_personality(void) {}

void *memcpy(void *to, const void *from, unsigned long size) {
    for (unsigned long i = 0; i < size; i++)
        ((char *)to)[i] = ((const char *)from)[i];
    return to;
}

void *memset(void *to, int byte, unsigned long size) {
    for (unsigned long i = 0; i < size; i++)
        ((char *)to)[i] = byte;
    return to;
}

/* Linux starts a process with its registers clear. */
void start(int is_guest) {
    run();
    for (unsigned long i = 0; is_guest && i < length; i++)
        __asm__ volatile("outb %0, %1" ::"a"(text[i]), "d"((short)0x3f8));
    if (is_guest)
        __asm__ volatile("outb %0, $0xf4" ::"a"((char)0));
#ifdef __x86_64__
    __asm__ volatile("syscall" ::"a"(60), "D"(0));
}

__asm__(".text\n.globl _start\n_start: mov $stack + (1 << 18), %esp\n mov %esi, %edi\n call start");
#else
    __asm__ volatile("int $0x80" ::"a"(1), "b"(0));
}

/* A Multiboot header, in a note since linkers put those first. A guest switches SSE on. */
__asm__(".section .note.multiboot, \"a\", @note\n.balign 4\n.long 0, 12, 0, 0x1badb002, 0, -0x1badb002\n"
        ".text\n.globl _start\n_start: mov $stack + (1 << 18) - 12, %esp\n push %eax\n test %eax, %eax\n jz 1f\n"
        "mov %cr4, %eax\n or $0x600, %eax\n mov %eax, %cr4\n fninit\n1: call start");
#endif
