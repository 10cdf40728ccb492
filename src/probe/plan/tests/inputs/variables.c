enum state { UNUSED, RUNNING = 3, DEAD = -1 };
typedef int pid_t;
struct link { struct link *next; };
struct proc {
    pid_t pid;
    char name[8];
    enum state state;
    unsigned nice : 3;
    int delta : 5;
    struct link link;
    union { unsigned short half[2]; unsigned whole; };
    double load;
    const char *title;
};

struct { int count; struct proc proc[3]; } ptable = { 3, {
    { 1, "init", RUNNING, 7, -3, { &ptable.proc[1].link }, { { 1, 2 } }, 0.5, "first" },
    { 2, "sh", DEAD, 1, 15, { &ptable.proc[2].link }, { { 3, 4 } }, -2.25, "second" },
    { 3, "cat", UNUSED, 0, -16, { &ptable.proc[0].link }, { { 5, 6 } }, 8, "third" },
} };
struct proc *cur = &ptable.proc[1];
unsigned long ticks = 40;
short grid[2][3] = { { 1, -2, 3 }, { 4, 5, -6 } };
static int count = 11;
static struct { long low, high; } split;
static const int limit = 9;
int other(void);

KEEP void use(long value) { sink = value; }

KEEP long work(struct proc *p, int rounds)
{
    static int calls;
    long total = 100;
    for (int i = 0; i < rounds; i++) {
        struct link *link = p->link.next;
        struct { int a; long b; } pair = { i + 1, total };
        int ch = HIDE(i * 7), dead = other();
        total += p->pid + ch, ticks++, count += 2, calls++, split.low += i, split.high -= total;
        use(total); /* here */
        use(pair.a + pair.b + ch + count + calls + split.low + split.high + limit + (long)link + p->pid);
        p = cur = (struct proc *)((char *)link - __builtin_offsetof(struct proc, link));
    }
    return total;
}

void run(void) { use(work(ptable.proc, HIDE(3))); }
