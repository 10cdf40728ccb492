/* Leaves the serial port alone. It shows the letters that are typed at the keyboard, and exits at a full stop. */
#include "guest.h"

#define SCREEN ((volatile u16 *)0xb8000)
#define YELLOW_ON_BLUE 0x1e00

/* By their scancodes in set 1. */
static const char keys[0x80] = "????????????????qwertyuiop????asdfghjkl?????zxcvbnm?.???? ";

PROBED void show(u32 cell, char letter) { SCREEN[cell] = YELLOW_ON_BLUE | letter; }

void boot_main(void)
{
    for (u32 i = 0; i < 5; i++)
        show(i, "type:"[i]);
    for (u32 cell = 82;;) {
        u8 code = in8(0x64) & 1 ? in8(0x60) : 0x80;
        if (code < 0x80 && keys[code] == '.')
            return;
        if (code < 0x80)
            show(cell++, keys[code]);
    }
}
