/*
 * The least that a VMM can do about an int3: it counts the exit and resumes. Prints the count.
 * usage: floor FLAT_IMAGE ENTRY RING
 */
#include <fcntl.h>
#include <linux/kvm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { TABLES = 0x1000, GDT = 0x4000, TSS = 0x5000, IDT = 0x8000, GATE = 0x9000, IMAGE = 0x100000, SIZE = 4 << 20 };

static int checked(int result, const char *what)
{
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}
#define ASK(fd, request, argument) checked(ioctl(fd, request, argument), #request)

static void fill_tables(char *ram)
{
    __u64 *words = (__u64 *)ram;
    words[TABLES / 8] = (TABLES + 0x1000) | 7;
    words[TABLES / 8 + 512] = (TABLES + 0x2000) | 7;
    words[TABLES / 8 + 1024] = 0xe7;
    words[TABLES / 8 + 1025] = 0x2000e7;
    memcpy(ram + GDT, (__u64[]){0, 0x00af9b000000ffff, 0x00cf93000000ffff, 0x00cff3000000ffff, 0x00affb000000ffff}, 40);
    memcpy(ram + TSS + 4, &(__u64){0x70000}, 8);
    ram[TSS + 102] = 104;
    words[IDT / 8 + 2 * 3] = 0xeeul << 40 | 8 << 16 | GATE;
    memcpy(ram + GATE, "\xe6\xeb\x48\xcf", 4); /* out 0xeb, al; iretq */
}

static void start_in_long_mode(int vcpu, __u64 entry, int ring)
{
    struct kvm_sregs sregs;
    ASK(vcpu, KVM_GET_SREGS, &sregs);
    sregs.ss = (struct kvm_segment){.selector = ring ? 0x1b : 0x10, .limit = -1, .type = 3, .present = 1, .dpl = ring, .db = 1, .s = 1, .g = 1};
    sregs.cs = (struct kvm_segment){.selector = ring ? 0x23 : 8, .limit = -1, .type = 11, .present = 1, .dpl = ring, .l = 1, .s = 1, .g = 1};
    sregs.tr = (struct kvm_segment){.selector = 0x28, .base = TSS, .limit = 0x2068, .type = 11, .present = 1};
    sregs.gdt = (struct kvm_dtable){.base = GDT, .limit = 39};
    sregs.idt = (struct kvm_dtable){.base = IDT, .limit = 4095};
    sregs.cr0 = 0x80000031, sregs.cr3 = TABLES, sregs.cr4 = 0x20, sregs.efer = 0x500;
    ASK(vcpu, KVM_SET_SREGS, &sregs);
    ASK(vcpu, KVM_SET_REGS, (&(struct kvm_regs){.rip = entry, .rsp = 0x80000, .rsi = 1, .rflags = 0x3002}));
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    int kvm = checked(open("/dev/kvm", O_RDWR), "/dev/kvm"), vm = ASK(kvm, KVM_CREATE_VM, 0);
    char *ram = mmap(0, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    checked(read(checked(open(argv[1], O_RDONLY), argv[1]), ram + IMAGE, SIZE - IMAGE), argv[1]);
    fill_tables(ram);
    ASK(vm, KVM_SET_USER_MEMORY_REGION, (&(struct kvm_userspace_memory_region){.memory_size = SIZE, .userspace_addr = (__u64)ram}));

    int vcpu = ASK(vm, KVM_CREATE_VCPU, 0);
    struct kvm_run *run = mmap(0, ASK(kvm, KVM_GET_VCPU_MMAP_SIZE, 0), PROT_READ | PROT_WRITE, MAP_SHARED, vcpu, 0);
    struct kvm_cpuid2 *cpuid = calloc(1, sizeof *cpuid + 256 * sizeof *cpuid->entries);
    cpuid->nent = 256;
    ASK(kvm, KVM_GET_SUPPORTED_CPUID, cpuid);
    ASK(vcpu, KVM_SET_CPUID2, cpuid);
    start_in_long_mode(vcpu, strtoul(argv[2], 0, 0), atoi(argv[3]));
    ASK(vcpu, KVM_SET_GUEST_DEBUG, &(struct kvm_guest_debug){.control = KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_USE_SW_BP});

    run->kvm_valid_regs = KVM_SYNC_X86_REGS;
    for (long exits = 0;; exits++) {
        ASK(vcpu, KVM_RUN, 0);
        if (run->exit_reason == KVM_EXIT_DEBUG || run->exit_reason == KVM_EXIT_INTERNAL_ERROR) {
            run->s.regs.regs.rip++;
            run->kvm_dirty_regs = KVM_SYNC_X86_REGS;
        } else if (run->exit_reason != KVM_EXIT_IO || run->io.port != 0xeb) {
            printf("%ld\n", exits);
            return run->exit_reason != KVM_EXIT_IO || ((char *)run)[run->io.data_offset];
        }
    }
}
