/* Makes a guest one with page tables of its own, as far as guestflow can tell, that has set memory aside for jumps. */
#include "../../images/markers/guestflow.h"
#include "guest.h"

GUESTFLOW_JUMP_SPACE(640, 128);

size_t root_of_page_tables(void)
{
    size_t root;
    asm volatile("mov %%cr3, %0" : "=r"(root));
    return root;
}
