/*
 * Calls `work`, which is C, CALLS times with a pointer to a random request and a count: as a guest or, with -DPROGRAM, as a
 * program.
 */
typedef unsigned long u64;

static struct request {
    u64 len;
    char name[24];
} requests[1 << 8];

__attribute__((noipa)) u64 work(struct request *p, u64 count) { return p->len * 0x101 + count; }

__attribute__((no_instrument_function)) int main(void)
{
    unsigned random = 0;
    int is_wrong = 0;
    for (unsigned index = 0; index < 1 << 8; index++) {
        requests[index].len = index;
        for (int letter = 0; letter < 16; letter++)
            requests[index].name[letter] = 'a' + (random = random * 1664525 + 1013904223) % 26;
    }
    for (u64 count = 0; count < CALLS; count++) {
        random = random * 1664525 + 1013904223;
        is_wrong |= work(&requests[random >> 24], count) != (random >> 24) * 0x101 + count;
    }
    return is_wrong;
}

#ifndef PROGRAM
void entry(void) { asm volatile("out %0, $0xf4" : : "a"((char)main())); }
#endif
