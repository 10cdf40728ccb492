/* The example's text, compressed and restored ROUNDS times: as a guest or, with -DPROGRAM, as a program. */
#ifdef PROGRAM
#define malloc example_malloc
#define free example_free
#define memcpy example_memcpy
#define memset example_memset
#define __stack_chk_fail example_stack_chk_fail
#endif
#define entry example_entry
#include "../../../images/zlib/guest.c"
#undef entry

int main(void)
{
    static z_stream packer, restorer;
    uInt length = text_end - text;
    int is_wrong = deflateInit(&packer, Z_DEFAULT_COMPRESSION) != Z_OK || inflateInit(&restorer) != Z_OK;
    for (int round = 0; round < ROUNDS && !is_wrong; round++) {
        deflateReset(&packer);
        packer.next_in = (Bytef *)text, packer.avail_in = length;
        packer.next_out = jobs->packed, packer.avail_out = MAX_TEXT;
        is_wrong |= deflate(&packer, Z_FINISH) != Z_STREAM_END;
        inflateReset(&restorer);
        restorer.next_in = jobs->packed, restorer.avail_in = packer.total_out;
        restorer.next_out = jobs->restored, restorer.avail_out = MAX_TEXT;
        is_wrong |= inflate(&restorer, Z_FINISH) != Z_STREAM_END || restorer.total_out != length;
    }
    return is_wrong;
}

void entry(void) { out(0xf4, main()); }
