/* Prints its serial input in upper case, up to a full stop. */
#include "guest.h"

void entry(void)
{
    for (u8 byte; (byte = read_byte()) != '.';)
        out8(SERIAL, byte >= 'a' && byte <= 'z' ? byte - 'a' + 'A' : byte);
    exit(0);
}
