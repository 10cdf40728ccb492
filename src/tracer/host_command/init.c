// The first process of a Linux guest that runs a host command. It has no C library, and does what plan.rs has written.
#include <asm/ioctls.h>
#include <asm/poll.h>
#include <asm/signal.h>
#include <asm/termios.h>
#include <asm/unistd.h>
#include <linux/errno.h>
#include <linux/fcntl.h>
#include <linux/mman.h>
#include <linux/mount.h>
#include <linux/sockios.h>
#include <linux/wait.h>

#define PLAN "/.guestflow/plan"
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { CONSOLE_PORT = 0xe9, EXIT_PORT = 0xf4 };
enum { FAILED = 125, CANNOT_RUN = 126, NOT_FOUND = 127, SIGNALLED = 128 };
// In piped input, this byte comes twice for itself, and before any other for the end.
enum { ESCAPE = 0xfe };
// The host sends so many bytes each time that the serial port's OUT1 changes.
enum { BLOCK = 2048 };

static long system_call(long number, const long argument[6]) {
    register long fourth __asm__("r10") = argument[3], fifth __asm__("r8") = argument[4];
    register long sixth __asm__("r9") = argument[5];
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(argument[0]), "S"(argument[1]), "d"(argument[2]), "r"(fourth), "r"(fifth), "r"(sixth)
                     : "rcx", "r11", "memory");
    return number;
}

#define SIX(a, b, c, d, e, f, ...) (long[]){(long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f)}
#define SYS(name, ...) system_call(__NR_##name, SIX(__VA_ARGS__, 0, 0, 0, 0, 0, 0))

static long length_of(const char *text) {
    long length = 0;
    while (text[length]) length++;
    return length;
}

static void say(const char *text) { SYS(write, 2, text, length_of(text)); }

static void complain(const char *attempt, const char *object, long error) {
    char number[] = {'0' + error / 100 % 10, '0' + error / 10 % 10, '0' + error % 10, 0};
    say("guestflow: cannot "), say(attempt), say(" "), say(object);
    say(": error "), say(number + (error < 100) + (error < 10)), say("\n");
}

static _Noreturn void finish(int status) {
    SYS(sync, 0);
    SYS(ioctl, 2, TCSBRK, 1); // waits until the console has drained
    if (SYS(ioperm, EXIT_PORT, 1, 1) == 0) __asm__ volatile("outb %b0, %1" ::"a"(status), "N"(EXIT_PORT));
    for (;;) SYS(exit, status);
}

static long must(long result, const char *attempt, const char *object) {
    if (result < 0) complain(attempt, object, -result), finish(FAILED);
    return result;
}

static void *map(long size, int flags, int file) {
    return (void *)must(SYS(mmap, 0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | flags, file), "read", PLAN);
}

// The plan is a row of lists. Each word has a mark before it and a zero after it, and a further zero ends a list.
static char **next_list(char **plan) {
    long count = 0;
    for (char *word = *plan; *word; word += length_of(word) + 1) count++;
    char **words = map((count + 1) * sizeof *words, MAP_ANONYMOUS, -1);
    for (long index = 0; index < count; index++, *plan += length_of(*plan) + 1) words[index] = *plan + 1;
    ++*plan;
    return words;
}

static char *read_plan(void) {
    int file = must(SYS(open, PLAN, O_RDONLY | O_CLOEXEC), "open", PLAN);
    return map(SYS(lseek, file, 0, 2), 0, file);
}

// A kernel may lack any of these, and many a command does without.
static void set_up_system(void) {
    static const char *const mounts[][2] = {
        {"proc", "/proc"},      {"sysfs", "/sys"},     {"tracefs", "/sys/kernel/tracing"},
        {"devtmpfs", "/dev"},   {"devpts", "/dev/pts"}, {"debugfs", "/sys/kernel/debug"},
        {"tmpfs", "/dev/shm"},
    };
    static const char *const links[][2] = {
        {"/proc/self/fd", "/dev/fd"}, {"fd/0", "/dev/stdin"}, {"fd/1", "/dev/stdout"}, {"fd/2", "/dev/stderr"},
    };
    for (unsigned index = 0; index < COUNT(mounts); index++) {
        SYS(mkdir, mounts[index][1], 0755);
        SYS(mount, mounts[index][0], mounts[index][1], mounts[index][0]);
    }
    for (unsigned index = 0; index < COUNT(links); index++) SYS(symlink, links[index][0], links[index][1]);

    enum { INTERNET = 2, DATAGRAMS = 2, UP = 1 };
    static struct { char name[16]; short flags, rest[11]; } loopback = {"lo", UP, {0}};
    int socket = SYS(socket, INTERNET, DATAGRAMS | O_CLOEXEC);
    SYS(ioctl, socket, SIOCSIFFLAGS, &loopback);
}

static void load_module(const char *path) {
    int file = must(SYS(open, path, O_RDONLY | O_CLOEXEC), "open", path);
    must(SYS(finit_module, file, ""), "load", path);
    SYS(close, file), SYS(unlink, path);
}

static void mount_share(const char *tag, char *path, int is_writable) {
    // The initramfs has these folders, unless they lie in /dev.
    for (char *end = path + 1; end[-1]; end++) {
        char kept = *end;
        if (kept == '/' || !kept) *end = 0, SYS(mkdir, path, 0755), *end = kept;
    }
    must(SYS(mount, tag, path, "virtiofs", is_writable ? 0 : MS_RDONLY), "mount", path);
}

static _Noreturn void relay_input(int console, int pipe) {
    static unsigned char bytes[BLOCK];
    for (long total = 0, is_escaped = 0, has_ended = 0; !has_ended;) {
        if (total % BLOCK == 0) SYS(ioctl, console, total / BLOCK % 2 ? TIOCMBIC : TIOCMBIS, &(int){TIOCM_OUT1});
        long count = SYS(read, console, bytes, sizeof bytes), kept = 0;
        total += count;
        for (long index = 0; index < count && !has_ended; index++) {
            has_ended = is_escaped && bytes[index] != ESCAPE;
            is_escaped = !is_escaped && bytes[index] == ESCAPE;
            if (!is_escaped && !has_ended) bytes[kept++] = bytes[index];
        }
        if (count <= 0 || (kept && SYS(write, pipe, bytes, kept) < 0)) break;
    }
    for (;;) SYS(exit, 0);
}

// A pipe with what comes from the serial port.
static int piped_input(int console) {
    static struct termios raw = {.c_cflag = B115200 | CS8 | CREAD | CLOCAL, .c_cc[VMIN] = 1};
    int ends[2];
    must(SYS(ioctl, console, TCSETS, &raw), "set up", "the serial port");
    must(SYS(pipe2, ends, O_CLOEXEC), "make", "a pipe");
    if (must(SYS(fork, 0), "start", "a process") == 0) SYS(close, ends[0]), relay_input(console, ends[1]);
    SYS(close, ends[1]);
    return ends[0];
}

// It goes past the kernel's terminal code, which would add to it and to the trace. Gives how many bytes there were.
static long relay_output(int pipe) {
    static char bytes[1 << 16];
    long count = SYS(read, pipe, bytes, sizeof bytes), left = count > 0 ? count : 0;
    const char *next = bytes;
    __asm__ volatile("rep outsb" : "+S"(next), "+c"(left) : "d"(CONSOLE_PORT) : "memory");
    return count;
}

static _Noreturn void become_command(int input, int output, char *path, char **arguments, char **environment) {
    SYS(dup2, input, 0), SYS(dup2, output, 1), SYS(dup2, output, 2);
    int group = SYS(getpid, 0);
    SYS(setpgid, 0, group), SYS(ioctl, 0, TIOCSPGRP, &group);
    SYS(ioperm, CONSOLE_PORT, 1, 0);
    SYS(rt_sigprocmask, SIG_SETMASK, &(long){0}, 0, sizeof(long));
    long error = -SYS(execve, path, arguments, environment);
    if (error != ENOENT) {
        complain("run", *arguments, error);
    } else {
        say("guestflow: cannot run "), say(*arguments);
        say(*path ? ": the guest lacks it or its interpreter; add its folder with --share\n" : ": command not found\n");
    }
    for (;;) SYS(exit, error == ENOENT ? NOT_FOUND : CANNOT_RUN);
}

// Relays `output` and reaps orphans until `command` ends, and gives its status as a shell would.
static int wait_for(int command, int output) {
    int children = must(SYS(signalfd4, -1, &(long){1 << (SIGCHLD - 1)}, sizeof(long)), "wait for", "the command");
    struct pollfd sources[] = {{output, POLLIN, 0}, {children, POLLIN, 0}};
    for (;;) {
        SYS(poll, sources, COUNT(sources), -1);
        if (sources[0].revents && relay_output(output) <= 0) sources[0].fd = -1;
        if (!sources[1].revents) continue;
        char signal[128];
        SYS(read, children, signal, sizeof signal);
        for (int child, status; (child = SYS(wait4, -1, &status, WNOHANG)) > 0;) {
            if (child != command) continue;
            SYS(kill, -1, SIGKILL);
            while (SYS(poll, sources, 1, 0) > 0 && relay_output(output) > 0) {}
            return status & 0x7f ? SIGNALLED + (status & 0x7f) : status >> 8;
        }
    }
}

__attribute__((force_align_arg_pointer)) _Noreturn void _start(void) {
    SYS(rt_sigprocmask, SIG_SETMASK, &(long){-1}, 0, sizeof(long));
    must(SYS(ioperm, CONSOLE_PORT, 1, 1), "use ports, which needs", "CONFIG_X86_IOPL_IOPERM and no lockdown");
    char *plan = read_plan();
    char **modules = next_list(&plan), **shares = next_list(&plan), **settings = next_list(&plan);
    char **arguments = next_list(&plan), **environment = next_list(&plan);
    char *path = settings[0], *folder = settings[1], has_terminal = *settings[2] == 't';

    set_up_system();
    for (; *modules; modules++) load_module(*modules);
    for (; *shares; shares += 3) mount_share(shares[0], shares[1], *shares[2] == 'w');
    must(SYS(chdir, folder), "enter", folder);

    // The terminal is this process's, since it would hang up and lose output at the end of its owner.
    SYS(setsid, 0);
    int flags = O_RDWR | O_CLOEXEC | (has_terminal ? 0 : O_NOCTTY);
    int console = must(SYS(open, "/dev/ttyS0", flags), "open", "ttyS0 in devtmpfs");
    int input = has_terminal ? console : piped_input(console), output[2] = {-1, console};
    if (!has_terminal) must(SYS(pipe2, output, O_CLOEXEC), "make", "a pipe");
    int command = must(SYS(fork, 0), "start", "a process");
    if (command == 0) become_command(input, output[1], path, arguments, environment);
    if (!has_terminal) SYS(close, input), SYS(close, output[1]);
    finish(wait_for(command, output[0]));
}
