/* Runs on the host: compresses standard input at the level given, for comparison with the zlib guest. */
#include <stdio.h>
#include <stdlib.h>
#include <zlib.h>

int main(int count, char **arguments)
{
    static Bytef text[1 << 20], packed[1 << 21];
    uLongf length = sizeof packed;
    if (count != 2 || compress2(packed, &length, text, fread(text, 1, sizeof text, stdin), atoi(arguments[1])) != Z_OK)
        return 1;
    return fwrite(packed, 1, length, stdout) != length;
}
