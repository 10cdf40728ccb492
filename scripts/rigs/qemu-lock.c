/*
 * QEMU raises a nested guest's pending interrupt without its global lock when that guest writes cr8, and then aborts at
 * its own assertion. OVMF writes cr8 in each timer interrupt. Preloaded, this takes the lock.
 */
#include <dlfcn.h>
#include <stdbool.h>

bool qemu_mutex_iothread_locked(void);
void qemu_mutex_lock_iothread_impl(const char *file, int line);
void qemu_mutex_unlock_iothread(void);

void tcg_handle_interrupt(void *cpu, int mask)
{
    static void (*original)(void *, int);
    bool was_locked = qemu_mutex_iothread_locked();
    if (!was_locked)
        qemu_mutex_lock_iothread_impl(__FILE__, __LINE__);
    if (!original)
        original = dlsym(dlopen("/usr/lib/x86_64-linux-gnu/qemu/accel-tcg-x86_64.so", RTLD_LAZY), __func__);
    original(cpu, mask);
    if (!was_locked)
        qemu_mutex_unlock_iothread();
}
