volatile int sink;
int table[4] = { 1, 2, 3, 4 };
char zeros[4096];

static inline __attribute__((always_inline)) void inner(int value) {
    sink = value * 3; /* line 6 */
}

static inline __attribute__((always_inline)) void middle(int value) {
    inner(value + 1);
    sink++;
}

__attribute__((noipa)) void heap_alloc(int size) {
    middle(size); /* line 15 */
    for (int i = 0; i < size; i++) /* line 16 */
        sink += table[i & 3];

    inner(size);
}

__attribute__((noipa)) void heap_free(int size) { inner(size); }

void _start(void) {
    heap_alloc(2);
    heap_free(2);
}
