/* Leaves every kind of marker around calls of `bump`, one of which comes from generated code. */
#include "guest.h"

#include "../../images/markers/guestflow.h"

void entry(void)
{
    /* call *%rdx; ret */
    static u8 code[] = {0xff, 0xd2, 0xc3};
    guestflow_text("hello");
    guestflow_push("outer");
    bump(0, 1);
    guestflow_push("inner");
    guestflow_correlate(0x77);
    bump(0, 2);
    guestflow_pop();
    bump(0, 3);
    guestflow_uncorrelate();
    guestflow_pop();
    guestflow_pop();
    guestflow_name_code("generated", code, sizeof code);
    ((void (*)(u64, u64, void *))code)(0, 4, bump);
    guestflow_forget_code(code);
    ((void (*)(u64, u64, void *))code)(0, 5, bump);
    exit(0);
}
