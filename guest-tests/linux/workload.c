// What the Linux tests do in the guest. The first argument names the job, and each prints what it has counted.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WORKERS = 4 };

static void require(int holds, const char *what) {
  if (holds) return;
  printf("FAILED: %s: %s\n", what, strerror(errno));
  exit(1);
}

static void move_to_cpu(int turn) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(turn % 2, &set);
  sched_setaffinity(0, sizeof set, &set); // with one CPU it stays where it is
}

static void in_workers(void (*work)(int worker, int count), int count) {
  for (int worker = 0; worker < WORKERS; worker++) {
    if (fork() == 0) {
      work(worker, count);
      exit(0);
    }
  }
  for (int status; wait(&status) > 0;) require(status == 0, "a worker");
}

// Even paths are created and stay open, so their descriptors count up. Odd ones do not exist.
static void open_paths(int worker, int count) {
  int first = -1;
  for (int i = 0; i < count; i++) {
    char path[32];
    snprintf(path, sizeof path, "/tmp/known-%d-%d", worker, i);
    if (i % 25 == 0) move_to_cpu(worker + i / 25);
    int fd = open(path, i % 2 ? O_RDONLY : O_WRONLY | O_CREAT, 0600);
    if (i == 0) first = fd;
    require(i % 2 ? fd < 0 && errno == ENOENT : fd == first + i / 2, path);
  }
  printf("pid.%d=%#x\nfirst_fd.%d=%#x\n", worker, getpid(), worker, first);
}

// The kernel's own probes are on for exactly these opens.
static void open_under_kprobes(int count) {
  int enable = open("/sys/kernel/tracing/events/kprobes/enable", O_WRONLY);
  require(write(enable, "1", 1) == 1, "enabling the kprobes");
  in_workers(open_paths, count);
  require(write(enable, "0", 1) == 1, "disabling the kprobes");
}

// Standard input is a folder. The kernel's store faults within filldir64, whose fix-up turns that into an error.
static void list_to_nowhere(int count) {
  while (count--) require(syscall(SYS_getdents64, STDIN_FILENO, 8, 4096) < 0 && errno == EFAULT, "a bad pointer");
}

long calls_so_far;

__attribute__((noipa)) long triple(long number) {
  calls_so_far++;
  return 3 * number;
}

__attribute__((noipa)) void call_triple(int worker, int count) {
  for (int i = 0; i < count; i++) {
    move_to_cpu(worker + i);
    require(triple(i) == 3 * i, "triple");
  }
}

__attribute__((noipa)) long load(const long *pointer) {
  return *pointer + 1;
}

// The kernel logs the code around the fault.
static void crash(void) {
  if (fork() == 0) exit(load(NULL));
  int status;
  require(wait(&status) > 0 && WTERMSIG(status) == SIGSEGV, "a crash");
}

// No other program of the guest's asks for its priority.
static void rename_itself(void) {
  struct rusage usage;
  getpriority(PRIO_PROCESS, 0);
  require(prctl(PR_SET_NAME, "renamed") == 0 && getrusage(RUSAGE_SELF, &usage) == 0, "renaming");
  printf("faults=%#lx\n", usage.ru_minflt);
}

int main(int argc, char **argv) {
  require(argc > 1, "usage: workload open COUNT | call COUNT | fault COUNT | crash | rename");
  int count = argc > 2 ? atoi(argv[2]) : 0;
  if (!strcmp(argv[1], "open")) open_under_kprobes(count);
  if (!strcmp(argv[1], "fault")) list_to_nowhere(count);
  if (!strcmp(argv[1], "crash")) crash();
  if (!strcmp(argv[1], "rename")) rename_itself();
  if (!strcmp(argv[1], "call")) in_workers(call_triple, count);
}
