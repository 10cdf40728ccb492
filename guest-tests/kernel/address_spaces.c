/* Calls `original` at its own address and through an alias, and other code at that address in another space. */
#include "kernel.h"

u64 original(u64), impostor(u64);

/* `original` adds its own address, which shows through which mapping it ran. */
IN_TEXT(".balign 4096\n" FUNCTION(original, "lea original(%rip), %rax; imul $1, %rdi; add %rdi, %rax; ret")
        ".balign 4096\n" FUNCTION(impostor, "lea 1000(%rdi), %rax; ret")
        ".balign 4096");

static u64 other_root[512] PAGE_ALIGNED;
static u64 (*function)(u64), argument, result;

static void call(void) { result = function(argument); }

static u64 call_at(u64 address, u64 with)
{
    function = (u64 (*)(u64))address;
    argument = with;
    run_in_chosen_ring(call);
    return result;
}

void kernel_main(void)
{
    const u64 home = (u64)original;
    map_page(SPARE, original, OPEN);
    for (u64 address = 0x100000; address < 0x200000; address += PAGE)
        *page_entry(other_root, address, 1) = (address == home ? (u64)impostor : address) | OPEN;

    CHECK(call_at(home, 1) == home + 1);
    load_root(other_root);
    CHECK(call_at(home, 2) == 1002);
    load_root(root_table);
    CHECK(call_at(SPARE, 3) == SPARE + 3);
    CHECK(call_at(home, 4) == home + 4);
}
