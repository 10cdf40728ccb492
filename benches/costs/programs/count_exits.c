/* Preloaded into a VMM, it prints how often KVM_RUN came back from the guest, leaving out interruptions by signals. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { KVM_RUN = 0xae80 };

static long exits;

int ioctl(int fd, unsigned long request, void *argument)
{
    int result = syscall(SYS_ioctl, fd, request, argument);
    if (request == KVM_RUN && (result == 0 || errno != EINTR))
        __atomic_add_fetch(&exits, 1, __ATOMIC_RELAXED);
    return result;
}

__attribute__((destructor)) static void report(void) { dprintf(1, "%ld\n", exits); }
