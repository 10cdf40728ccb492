/* A kernel that has a handler for every exception, and triple-faults all the same. docs/tasks.md finds out why. */
#include <stdint.h>

struct gate {
    uint16_t offset_low, selector;
    uint8_t stack, attributes;
    uint16_t offset_middle;
    uint64_t offset_high;
};

enum { EXCEPTIONS = 32, PRESENT_INTERRUPT_GATE = 0x8e };

static struct gate idt[EXCEPTIONS];

static void on_exception(void) {
    __asm__ volatile("outb %0, $0xf4" : : "a"((uint8_t)1));
}

static void load_idt(void) {
    uint16_t code_segment;
    uint64_t handler = (uint64_t)on_exception;
    __asm__("mov %%cs, %0" : "=r"(code_segment));
    for (int vector = 0; vector < EXCEPTIONS; vector++)
        idt[vector] = (struct gate){handler, code_segment, 0, PRESENT_INTERRUPT_GATE, handler >> 16, handler >> 32};
    struct __attribute__((packed)) { uint16_t limit; void *base; } pointer = {EXCEPTIONS - 1, idt};
    __asm__ volatile("lidt %0" : : "m"(pointer) : "memory");
}

uint32_t read_register(volatile uint32_t *base, int index) {
    return base[index];
}

void entry(void) {
    load_idt();
    uint8_t version = read_register((uint32_t *)0x7f0000000000, 4);
    __asm__ volatile("outb %0, $0xf4" : : "a"(version));
}
