/* Reads and writes variables of several types, one of which only a pointer leads to. */
#include "guest.h"

enum state { CLOSED, OPEN };
struct account { int balance; enum state state; char owner[8]; };

volatile struct account accounts[3];
volatile u32 history[2048];
const char *volatile last_owner;

PROBED static void deposit(volatile struct account *account, int amount)
{
    asm volatile(SITE(adds) "add %1, %0" : "+m"(account->balance) : "r"(amount));
}

PROBED static int audit(void)
{
    int balance;
    asm volatile(SITE(reads) "mov %1, %0" : "=r"(balance) : "m"(accounts[1].balance));
    return balance;
}

PROBED static void forget(void)
{
    void *to = (void *)history;
    size_t count = COUNT(history);
    asm volatile(SITE(clears) "rep stosl" : "+D"(to), "+c"(count) : "a"(0) : "memory");
}

void entry(void)
{
    accounts[1].state = OPEN;
    last_owner = "ada";
    for (u32 turn = 0; turn < 6; turn++)
        deposit(&accounts[(turn + 1) % 2], turn % 4 ? 0 : -5);
    history[1500] = 7;
    report("balance", -audit());
    forget();
    print("waiting\n");
    while (read_byte() != 'q')
        deposit(&accounts[2], 1);
    exit(0);
}
