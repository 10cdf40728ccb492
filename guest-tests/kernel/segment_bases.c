/* Reads and writes through fs and gs. */
#include "kernel.h"

u64 fs_area[2] = {0, 11}, gs_area[2] = {0, 3};

void use_segments(void);
IN_TEXT(FUNCTION(use_segments, "mov %fs:8, %rax; imul %gs:8, %rax; mov %rax, %gs:0\n"
                               "xor %ecx, %ecx; add %rax, %fs:(%rcx); lock incq %fs:(%rcx); ret"));

void kernel_main(void)
{
    write_msr(MSR_FS_BASE, (u64)fs_area);
    write_msr(MSR_GS_BASE, (u64)gs_area);
    run_in_chosen_ring(use_segments);
    CHECK(gs_area[0] == 33 && fs_area[0] == 34);
}
