/*
 * A 32-bit kernel with its own GDT and IDT. A byte of serial input chooses its paging: none, two levels or PAE.
 * With paging, it also makes system calls, maps pages on demand, and works on a stack at a high address.
 */
#include "tables.h"

#define HIGH 0xc0000000
#define ON_DEMAND 0x200000
#define SMALL_PAGE 0x03
#define CR4_PAE 0x20
#define PER_CPU 0x18
#define PAGE_FAULT 14
#define SYSTEM_CALL 0x40
#define ROUNDS 4

struct account { u32 id; int balance; };

static u64 gdt[4] = {0, FLAT(0x9b), FLAT(0x93)};
static struct gate idt[SYSTEM_CALL + 1];
static u32 directory[1024] PAGE_ALIGNED, table[1024] PAGE_ALIGNED;
static u64 pae_root[4] PAGE_ALIGNED, pae_directory[512] PAGE_ALIGNED, pae_table[1024] PAGE_ALIGNED;
static u8 work_stack[2 * PAGE] PAGE_ALIGNED;
static u32 per_cpu[2], fibonacci_calls, faults, system_calls;
static u8 paging;

void page_fault_entry(void), system_call_entry(void), call_on_stack(void (*function)(void), void *stack);

IN_TEXT(FUNCTION(page_fault_entry, "pusha; mov %cr2, %eax; push %eax; call map_on_demand; pop %eax; popa; add $4, %esp; iret")
        FUNCTION(system_call_entry, "push %ecx; push %edx; push %eax; call serve; pop %edx; pop %edx; pop %ecx; iret")
        FUNCTION(call_on_stack, "push %ebp; mov %esp, %ebp; mov 12(%ebp), %esp; call *8(%ebp); leave; ret"));

static void map(u32 page) { pae_table[page] = table[page] = page * PAGE | SMALL_PAGE; }

PROBED void map_on_demand(u32 addr)
{
    faults++;
    map((addr - HIGH) / PAGE);
}

PROBED u32 serve(u32 number) { return bump(number, ++system_calls); }

PROBED static u32 fibonacci(u32 n)
{
    fibonacci_calls++;
    if (n < 2)
        return n;
    volatile u32 first = fibonacci(n - 1), second = fibonacci(n - 2);
    return first + second;
}

PROBED static long long deposit(struct account *account, short amount, const char *note, long long scale, u8 fee)
{
    account->balance += amount - fee + (*note == 'r');
    return account->balance * scale;
}

/* It takes its arguments off the stack itself. */
__attribute__((stdcall)) PROBED static int difference(int from, int to) { return to - from; }

PROBED static void count_per_cpu(u32 step) { asm volatile("add %0, %%gs:4" : : "r"(step) : "memory", "cc"); }

PROBED static void work(void)
{
    struct account account = {7, 100};
    for (int round = 0; round < ROUNDS; round++) {
        report_nth("deposit", round, deposit(&account, -50 * round, "rent", 0x100000001, 200));
        report_nth("difference", round, difference(round, 10 * round));
        count_per_cpu(round);
        if (paging != 'n') {
            u32 result;
            asm volatile("int %1" : "=a"(result) : "i"(SYSTEM_CALL), "a"(round) : "memory");
            ((volatile u32 *)(HIGH + ON_DEMAND))[round * PAGE] = result;
            CHECK(((volatile u32 *)ON_DEMAND)[round * PAGE] == 2u * round + 1);
        }
    }
    report("fibonacci", fibonacci(7));
    report("per_cpu", per_cpu[1]);
}

void boot_main(void)
{
    paging = read_byte();
    gdt[PER_CPU / 8] = SEGMENT((u32)per_cpu, 1, 0x93);
    load_gdt(gdt, sizeof gdt);
    asm volatile("mov %0, %%gs" : : "r"(PER_CPU));
    idt[PAGE_FAULT] = gate_to(page_fault_entry, INTERRUPT_GATE);
    idt[SYSTEM_CALL] = gate_to(system_call_entry, INTERRUPT_GATE);
    load_idt(idt, sizeof idt);

    /* The boot stack comes last in the image. */
    for (u32 page = 0x100; page <= (u32)__builtin_frame_address(0) / PAGE; page++)
        map(page);
    directory[0] = directory[HIGH >> 22] = (u32)table | SMALL_PAGE;
    pae_root[0] = pae_root[HIGH >> 30] = (u32)pae_directory | 1;
    pae_directory[0] = (u32)pae_table | SMALL_PAGE;
    pae_directory[1] = (u32)(pae_table + 512) | SMALL_PAGE;
    if (paging != 'n')
        enable_paging(paging == 'p' ? (void *)pae_root : directory, paging == 'p' ? CR4_PAE : 0);

    call_on_stack(work, (void *)((u32)work_stack + sizeof work_stack + (paging == 'n' ? 0 : HIGH)));
    report("fibonacci_calls", fibonacci_calls);
    report("faults", faults);
    report("system_calls", system_calls);
}
