/* As much of UEFI as the application and the driver use. */
#pragma once

#include <stdint.h>

#define EFIAPI __attribute__((ms_abi))
#define EXPORTED __attribute__((noinline, visibility("hidden")))

typedef uint64_t Status;

typedef struct Console {
    void *reset;
    EFIAPI Status (*write)(struct Console *, const uint16_t *text);
} Console;

typedef struct {
    uint64_t before[25];
    EFIAPI Status (*load_image)(uint8_t, void *parent, void *path, const void *file, uint64_t size, void **image);
    EFIAPI Status (*start_image)(void *image, uint64_t *, uint16_t **);
} BootServices;

typedef struct {
    uint64_t before[8];
    Console *output;
    uint64_t between[3];
    BootServices *boot;
} System;

/* Prints the line "NAME=0xVALUE". */
static void report(System *system, const char *name, uint64_t value)
{
    uint16_t line[64], *next = line;
    while (*name)
        *next++ = *name++;
    for (const char *prefix = "=0x"; *prefix;)
        *next++ = *prefix++;
    for (int shift = 60; shift >= 0; shift -= 4)
        *next++ = "0123456789abcdef"[value >> shift & 15];
    for (const char *end = "\r\n"; (*next++ = *end++);)
        ;
    system->output->write(system->output, line);
}
